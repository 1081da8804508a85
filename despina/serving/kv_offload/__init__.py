"""Keeps on disk the blocks and snapshots that leave the pool, so that they outlive it."""
