"""Lets a model that takes ordinary requests answer them after `execute` has returned.

Triton matches what `execute` returns to its requests by their order, and loses count for good if
it once gives up waiting. An answer that goes through a request's own sender can reach no other.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from despina.backend.direct_inputs import read_envelope
from despina.backend.responder import Responder
from despina.backend.triton_api import inputs_of
from despina.errors import ErrorCode, RequestError
from despina.protocol.calls import Origin
from despina.protocol.tensors import Tensors
from despina.telemetry.record import Record
from despina.telemetry.recorder import Recorder

_MAX_IN_HAND = 1024


class Asked(NamedTuple):
    inputs: Tensors
    outputs: list[str]
    is_cancelled: Callable[[], bool]
    record: Record


class DeferredAnswers:
    """One thread calls `serve` for each request, in the order of their arrival."""

    def __init__(
        self, serve: Callable[[Asked], Tensors | Future[Tensors]], recorder: Recorder | None = None
    ) -> None:
        self._recorder = recorder
        self._serve = serve
        self._thread = ThreadPoolExecutor(1, "host")
        self._places = threading.Semaphore(_MAX_IN_HAND)

    def take(self, requests: list[Any]) -> None:
        for request in requests:
            responder, record = Responder(request), Record(Origin(via="triton"))
            has_place = self._places.acquire(blocking=False)
            try:
                record.origin = read_envelope(request).origin
                if not has_place:
                    message = f"The model already has {_MAX_IN_HAND:,} requests. Try again shortly."
                    raise RequestError(ErrorCode.QUEUE_FULL, message)
                wanted = list(request.requested_output_names())
                asked = Asked(inputs_of(request), wanted, responder.is_cancelled, record)
                served = self._thread.submit(self._serve, asked)
            except Exception as error:  # One that escaped would fail the other requests as well.
                (served := Future()).set_exception(error)
            served.add_done_callback(partial(self._respond, responder, record, has_place))

    def close(self) -> None:
        self._thread.shutdown()

    def _respond(
        self, responder: Responder, record: Record, has_place: bool, served: Future[Any]
    ) -> None:
        failure = None
        try:
            if isinstance(outputs := served.result(), Future):
                outputs.add_done_callback(partial(self._respond, responder, record, has_place))
                return
            responder.send(outputs, final=True)
        except Exception as error:
            responder.send_error(error)
            failure = error.code if isinstance(error, RequestError) else ErrorCode.INTERNAL
        if self._recorder:
            self._recorder.end(record, failure)
        if has_place:
            self._places.release()
