"""Runs Triton and the gateway for `despina serve`, and restarts whichever fails."""
