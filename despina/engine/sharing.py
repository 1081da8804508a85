"""Keeps any one request from making the others' steps long. It never changes an answer."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from time import monotonic
from typing import Any

from despina.engine.request import Request, Sequence

#: A step waits for other threads about as long as the last one took, within these bounds.
_LEAST_PATIENCE_SECONDS = 0.05
_MOST_PATIENCE_SECONDS = 0.2
#: What one request's draws may take of a step. It always gets one.
_MAX_DRAWING_SECONDS = 0.1


class Patience:
    """Waits a little for what sequences await. One that it gives up on sits out until it is ready.

    Most grammars' masks come well within the wait, so their sequences miss no step and no draft.
    """

    def __init__(self, on_late_arrival: Callable[[], None]) -> None:
        self._on_late_arrival = on_late_arrival
        self._seconds_left = _LEAST_PATIENCE_SECONDS
        self._late: set[Future[Any]] = set()

    def renew(self, step_seconds: float) -> None:
        self._seconds_left = min(max(step_seconds, _LEAST_PATIENCE_SECONDS), _MOST_PATIENCE_SECONDS)

    def wait_for(self, sequences: Iterable[Sequence]) -> None:
        self._late = {future for future in self._late if not future.done()}
        awaited = {each.awaited for each in sequences if each.awaited and each.is_awaiting}
        if not (awaited := awaited - self._late):
            return
        began_at = monotonic()
        late = wait(awaited, max(0.0, self._seconds_left)).not_done
        self._seconds_left -= monotonic() - began_at
        self._late |= late
        for future in late:
            future.add_done_callback(lambda _: self._on_late_arrival())


def affordable_draws(request: Request) -> int:
    """How many rows of logits a request may have in one step."""
    return max(1, int(_MAX_DRAWING_SECONDS / max(request.stats.draw_seconds, 1e-9)))


def over_their_share(sequences: Iterable[Sequence]) -> list[Sequence]:
    """Those that must sit this step out. A request's shortest replies go first."""
    by_request: defaultdict[Request, list[Sequence]] = defaultdict(list)
    for sequence in sequences:
        by_request[sequence.request].append(sequence)
    excess = []
    for request, own in by_request.items():
        if len(own) > (count := affordable_draws(request)):
            excess += sorted(own, key=lambda each: len(each.output_ids))[count:]
    return excess
