"""One processor for each family that sees."""
