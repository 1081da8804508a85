"""A generation for a caller that uses Triton's own gRPC or /generate."""

from despina.backend.direct_inputs import DirectRequest
from despina.backend.direct_outputs import DirectReply
from despina.backend.responder import Responder
from despina.protocol.events import Done, Failed, GenerationEvent
from despina.serving.job import Job
from despina.serving.service import Decoder


class DirectCall:
    def __init__(self, direct: DirectRequest, responder: Responder, decoder: Decoder) -> None:
        self._is_streamed = direct.is_streamed
        self._reply = DirectReply(direct)
        self._responder = responder
        self._decoder = decoder
        self.job = Job("", direct.request, self)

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
        # A send that fails also finishes the responder, and leaves the job running.
        if self._responder.is_finished or self._responder.is_cancelled():
            self._decoder.cancel(self.job)
            return False
        return True
