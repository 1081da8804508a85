"""From a model's config and weights to the packed graph."""
