"""Tool calls: each family's format, the grammar that holds a call to it, and its reader."""
