"""One caller's request, from its arrival to its last event."""

import threading
import time
from dataclasses import dataclass, field
from typing import Protocol

from despina.engine.events import TokenChosen
from despina.engine.request import Request
from despina.protocol.calls import GenerationRequest
from despina.protocol.events import GenerationEvent
from despina.serving.output_processor import OutputProcessor
from despina.telemetry.record import Record


class Sink(Protocol):
    def send(self, events: list[GenerationEvent]) -> None:
        """Takes all that a step or a few had for this caller. It may be called from any thread."""


@dataclass(eq=False, slots=True)
class Pass:
    """One of several engine requests that serve a caller's in turn. A worker waits for its end."""

    request: Request
    tokens: list[TokenChosen] = field(default_factory=list)
    has_ended: threading.Event = field(default_factory=threading.Event)


@dataclass(eq=False, slots=True)
class RequestState:
    sink: Sink
    #: The caller's name for it, which goes on its events.
    id: str
    asked: GenerationRequest
    received_at: float = field(default_factory=time.monotonic)
    #: Set once the engine has the request.
    output: OutputProcessor | None = None
    #: Takes the place of `output` in a transcription.
    latest_pass: Pass | None = None
    record: Record = field(init=False)

    def __post_init__(self) -> None:
        self.record = Record(self.asked.origin, self.asked.options)

    @property
    def key(self) -> str:
        return request_key(self.sink, self.id)

    @property
    def deadline(self) -> float | None:
        timeout_ms = self.asked.options.timeout_ms
        return self.received_at + timeout_ms / 1000 if timeout_ms else None


def request_key(sink: Sink, request_id: str) -> str:
    """The engine's name for a request. Unlike its id, it is unique among all callers."""
    return f"{id(sink)} {request_id}"
