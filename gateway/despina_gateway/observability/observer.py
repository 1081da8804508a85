"""The seam where metrics, logs and traces attach to a generation."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from despina.errors import RequestError
from despina.protocol.calls import GenerationRequest
from despina.protocol.events import Delta, Done


class Arrival(NamedTuple):
    request_id: str
    headers: Mapping[str, str]
    model_id: str
    request: GenerationRequest


class Observer(Protocol):
    """Follows one generation, from its arrival."""

    def on_delta(self, delta: Delta) -> None:
        """Runs for every token, so it must be cheap."""

    def on_end(self, outcome: Done | RequestError) -> None:
        """Runs exactly once. A client that left shows as the error `cancelled`."""


ObserverFactory = Callable[[Arrival], Observer]
