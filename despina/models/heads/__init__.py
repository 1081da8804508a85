"""Draft heads: a layer or a few that guess tokens from a larger model's hidden states."""
