"""Serves those who call a decoder with Triton's own gRPC, /generate, an ensemble or BLS."""

from typing import Any
from weakref import WeakSet

import numpy as np

from despina.backend.direct_inputs import (
    DirectEnvelope,
    DirectRequest,
    asks_to_cancel,
    read_direct_request,
    read_envelope,
)
from despina.backend.direct_outputs import DirectReply
from despina.backend.responder import Responder
from despina.backend.watch import Watch
from despina.errors import as_request_error, invalid, quoted
from despina.protocol.calls import Origin
from despina.protocol.events import Done, Failed, GenerationEvent
from despina.protocol.tensors import Tensors
from despina.serving.service import DecoderService
from despina.telemetry.record import Record


class DirectCalls:
    """`receive` is only ever called by Triton's one execute thread."""

    def __init__(self, decoder: DecoderService, watch: Watch) -> None:
        self._decoder = decoder
        self._watch = watch
        self._calls: WeakSet[_Call] = WeakSet()

    def receive(self, request: Any, inputs: Tensors, responder: Responder) -> None:
        origin = Origin(via="triton")
        try:
            envelope = read_envelope(request)
            origin = envelope.origin
            if asks_to_cancel(inputs):
                self._cancel(envelope)
                responder.send({"text_output": np.array([b""], object)}, final=True)
                return
            direct = read_direct_request(inputs, envelope)
        except Exception as error:
            refusal = as_request_error(error)
            self._decoder.recorder.end(Record(origin), refusal.code)
            responder.send_error(refusal)
            return
        call = _Call(direct, envelope.scope, responder, self._decoder)
        self._decoder.generate(call, "", direct.request)
        self._calls.add(call)
        self._watch.add(call)

    def _cancel(self, envelope: DirectEnvelope) -> None:
        """Triton passes no cancel on to an ensemble's running step, or to a BLS call."""
        if not (request_id := envelope.origin.request_id):
            raise invalid("A cancel needs the id of the request that it ends.", "cancel")
        named = [call for call in self._calls if call.is_open_as(envelope.scope, request_id)]
        if len(named) > 1:
            raise invalid(
                f"{len(named)} open requests have the id {quoted(request_id)}, so none was "
                "cancelled. Give each request an id of its own.",
                "cancel",
            )
        for call in named:
            self._decoder.cancel(call, "")


class _Call:
    """The sink of one request."""

    def __init__(
        self, direct: DirectRequest, scope: str, responder: Responder, decoder: DecoderService
    ) -> None:
        self._name = scope, direct.request.origin.request_id
        self._is_streamed = direct.is_streamed
        self._reply = DirectReply(direct)
        self._responder = responder
        self._decoder = decoder

    def is_open_as(self, scope: str, request_id: str) -> bool:
        return self._name == (scope, request_id) and not self._responder.is_finished

    def send(self, events: list[GenerationEvent]) -> None:
        if isinstance(last := events[-1], Failed):
            self._responder.send_error(last.as_error())
            return
        for event in events:
            self._reply.add(event)
        # The final flag rides on a real response, since some clients never see an empty one.
        is_done = isinstance(last, Done)
        if is_done or (self._is_streamed and self._reply.has_deltas):
            self._responder.send(self._reply.take(), final=is_done)

    def tick(self) -> bool:
        # A send that fails also finishes the responder, and leaves the request running.
        if self._responder.is_finished or self._responder.is_cancelled():
            self._decoder.cancel(self, "")
            return False
        return True
