"""The `despina` command: its flags, variables and config files, and what each command does."""
