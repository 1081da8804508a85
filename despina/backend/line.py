"""The decoder's end of a gateway's line. `despina.protocol.calls` describes the protocol."""

import time

from despina.backend.responder import Responder
from despina.errors import invalid
from despina.protocol.calls import HEARTBEAT_SECONDS, Generate
from despina.protocol.events import Done, Failed, GenerationEvent
from despina.serving.job import Job
from despina.serving.service import Decoder

# Half the promised interval, which leaves room for a late tick.
_BEAT_SECONDS = HEARTBEAT_SECONDS / 2


class Line:
    def __init__(self, responder: Responder, decoder: Decoder) -> None:
        self._responder = responder
        self._decoder = decoder
        self._jobs: dict[str, Job] = {}
        self._checked_at = time.monotonic()

    @property
    def is_open(self) -> bool:
        return not self._responder.is_finished

    def generate(self, call: Generate) -> None:
        if call.id in self._jobs:
            raise invalid("A generation with this id is still running on the line.")
        job = self._jobs[call.id] = Job(call.id, call.request, self)
        self._decoder.generate(job)
        # The watch may have closed the line just before the job was listed.
        if not self.is_open:
            self.cancel(call.id)

    def cancel(self, id: str) -> None:
        if (job := self._jobs.get(id)) is not None:
            self._decoder.cancel(job)

    def close(self) -> None:
        self._responder.send_events([], final=True)
        for id in self._jobs.copy():
            self.cancel(id)

    def send(self, events: list[GenerationEvent]) -> None:
        for event in events:
            if isinstance(event, Done | Failed):
                del self._jobs[event.id]
        self._responder.send_events([*events], final=False)

    def tick(self) -> bool:
        now = time.monotonic()
        if now - self._checked_at >= _BEAT_SECONDS:
            self._checked_at = now
            if self._responder.is_cancelled():
                self.close()
        # A stuck engine stays silent, so that the gateway fails its streams.
        if now - self._responder.last_sent_at >= _BEAT_SECONDS and self._decoder.is_healthy:
            self._responder.send_events([], final=False)
        if self.is_open:
            return True
        self.close()  # A send that failed has left its jobs running.
        return False
