"""The routes that generate nothing, one module for each resource."""
