"""One caller's request, from its arrival to its last event."""

import itertools
import time
from dataclasses import dataclass, field
from typing import Protocol

from despina.protocol.calls import GenerationRequest
from despina.protocol.events import GenerationEvent

_serials = itertools.count()


class Sink(Protocol):
    def send(self, events: list[GenerationEvent]) -> None:
        """Takes all that one step had for this caller. It may be called from any thread."""


@dataclass(frozen=True, eq=False, slots=True)
class Job:
    #: The caller's name for it, which goes on its events.
    id: str
    request: GenerationRequest
    sink: Sink
    #: The engine's name for it. Unlike `id`, it is unique among all callers.
    key: str = field(default_factory=lambda: str(next(_serials)))
    received_at: float = field(default_factory=time.monotonic)

    @property
    def deadline(self) -> float | None:
        timeout_ms = self.request.options.timeout_ms
        return self.received_at + timeout_ms / 1000 if timeout_ms else None
