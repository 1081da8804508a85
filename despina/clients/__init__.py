"""Programs that talk to a running server: the terminal chat and the load generator."""
