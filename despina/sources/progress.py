"""Tells whoever asked for a model how far its download and conversion have come."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Progress(NamedTuple):
    status: str
    #: Only a download has these. Each is reported at 0 bytes before it begins.
    file: str | None = None
    completed_bytes: int = 0
    total_bytes: int = 0


OnProgress = Callable[[Progress], None]

listener: ContextVar[OnProgress | None] = ContextVar("listener", default=None)


@contextmanager
def reported_to(on_progress: OnProgress | None) -> Iterator[None]:
    """It may be called from another thread. With none, a terminal gets the hub's own bars."""
    token = listener.set(on_progress)
    try:
        yield
    finally:
        listener.reset(token)


def report(progress: Progress) -> None:
    if on_progress := listener.get():
        on_progress(progress)
