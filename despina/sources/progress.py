"""Tells whoever asked for a model how far its download and conversion have come."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple


class Progress(NamedTuple):
    status: str
    #: Only a download has these. Each is reported at 0 bytes before it begins.
    file: str | None = None
    completed_bytes: int = 0
    total_bytes: int = 0


OnProgress = Callable[[Progress], None]

_listener: ContextVar[OnProgress | None] = ContextVar("listener", default=None)


@contextmanager
def reported_to(on_progress: OnProgress | None) -> Iterator[None]:
    """It may be called from another thread. With none, a terminal gets the hub's own bars."""
    token = _listener.set(on_progress)
    try:
        yield
    finally:
        _listener.reset(token)


def report(progress: Progress) -> None:
    if on_progress := _listener.get():
        on_progress(progress)


def progress_bar(name: str) -> Any:
    """The hub client tells its progress only to a class like tqdm. None is its own."""
    from tqdm import tqdm

    if (on_progress := _listener.get()) is None:
        return None

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, total: int | None, initial: int = 0, **_: object) -> None:
            super().__init__(total=total, initial=initial, disable=True)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            assert on_progress
            on_progress(Progress(f"pulling {name}", name, int(self.n), int(self.total or 0)))

        def update_transfer(self, _: object) -> None:
            """Without this, a Xet download would count its compressed bytes in a second bar."""

        def set_postfix_str(self, *_: object, **__: object) -> None:
            """A speed, which the listener can work out."""

        set_transfer_postfix_str = set_postfix_str

    return Bar
