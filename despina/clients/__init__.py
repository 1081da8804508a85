"""Programs that talk to a running server: the terminal chat, batches and the load generator."""
