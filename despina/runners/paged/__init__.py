"""The fast path: a packed graph, our operators, and one pool that they update in place."""

from despina.runners.paged.runner import PagedRunner

__all__ = ["PagedRunner"]
