"""Where a model's files come from: a folder, or the hub."""
