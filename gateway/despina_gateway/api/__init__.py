"""The HTTP routes: one module for each resource, which lists its own in `routes`."""
