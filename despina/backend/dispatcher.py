"""Routes each Triton request: to a gateway's stream, to a query, or to a direct generation."""

import json
import time
import uuid
from typing import Any

from despina.backend.companions import open_companions
from despina.backend.direct_inputs import read_direct_request
from despina.backend.direct_outputs import DirectCall
from despina.backend.responder import Responder
from despina.backend.triton_api import (
    bind_to_own_cpus,
    forward_logs,
    inputs_of,
    read_settings,
    version_folder,
)
from despina.backend.watch import Watch
from despina.errors import ErrorCode, RequestError, SetupError, as_request_error, invalid
from despina.protocol import calls, tensors
from despina.protocol.calls import HEARTBEAT_SECONDS, Generate
from despina.protocol.events import GenerationEvent, Reply
from despina.protocol.replies import Description, Opened, Status
from despina.serving.model import open_model
from despina.serving.service import DecoderService

_MAX_STREAMS = 4096
# Half the promised interval, which leaves room for a late tick.
_BEAT_SECONDS = HEARTBEAT_SECONDS / 2


class StreamSink:
    """The decoder's end of a gateway's multiplexed stream; see `despina.protocol.calls`."""

    def __init__(self, responder: Responder, decoder: DecoderService) -> None:
        self._responder = responder
        self._decoder = decoder
        self._checked_at = time.monotonic()

    @property
    def is_open(self) -> bool:
        return not self._responder.is_finished

    def generate(self, call: Generate) -> None:
        self._decoder.generate(self, call.id, call.request)
        # The watch may have closed the stream just before the request was listed.
        if not self.is_open:
            self.cancel(call.id)

    def cancel(self, id: str) -> None:
        self._decoder.cancel(self, id)

    def close(self) -> None:
        self._responder.send_events([], final=True)
        self._decoder.cancel_all(self)

    def send(self, events: list[GenerationEvent]) -> None:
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
        self.close()  # A send that failed has left its requests running.
        return False


class Dispatcher:
    """`receive` is only ever called by Triton's one execute thread."""

    def __init__(self, decoder: DecoderService, description: Description) -> None:
        self._decoder = decoder
        self._watch = Watch()
        self._streams: dict[str, StreamSink] = {}
        self._opened = Opened(kind="opened", instance_id=uuid.uuid4().hex, description=description)

    def receive(self, request: Any) -> None:
        responder = Responder(request)
        try:
            inputs = inputs_of(request)
            if tensors.CALL in inputs:
                self._serve_call(calls.decode_call(inputs[tensors.CALL][0]), responder)
            else:
                direct = read_direct_request(inputs, request.parameters())
                call = DirectCall(direct, responder, self._decoder)
                self._decoder.generate(call, "", direct.request)
                self._watch.add(call)
        except Exception as error:
            responder.send_error(as_request_error(error))

    def status(self) -> Status:
        return self._decoder.status()

    def close(self) -> None:
        self._watch.close()
        self._decoder.close()
        for stream in self._streams.values():
            stream.close()

    def _serve_call(self, call: calls.Call, responder: Responder) -> None:
        match call:
            case calls.Open():
                self._open_stream(call.stream, responder)
            case calls.Generate() | calls.Cancel() | calls.Close():
                self._use_stream(call, responder)
            case calls.Prefill() | calls.ReadBlocks() | calls.Finish():
                self._decoder.lend(call, responder.send_kv)
            case calls.Embed() | calls.Abandon():
                raise invalid("This model writes text, and gives no embeddings.")
            case _:
                self._decoder.ask(call, lambda event: responder.send_events([event], final=True))

    def _open_stream(self, name: str, responder: Responder) -> None:
        self._streams = {name: stream for name, stream in self._streams.items() if stream.is_open}
        if name in self._streams:
            raise invalid("A stream of this name is already open.")
        if len(self._streams) >= _MAX_STREAMS:
            raise RequestError(ErrorCode.QUEUE_FULL, f"{_MAX_STREAMS} streams are already open.")
        stream = self._streams[name] = StreamSink(responder, self._decoder)
        responder.send_events([Reply(type="reply", result=self._opened)], final=False)
        self._watch.add(stream)

    def _use_stream(
        self, call: calls.Generate | calls.Cancel | calls.Close, responder: Responder
    ) -> None:
        stream = self._streams.get(call.stream)
        if stream is None or not stream.is_open:
            responder.send_events([], final=True)
            return
        match call:
            case calls.Generate():
                stream.generate(call)
            case calls.Cancel():
                stream.cancel(call.id)
            case calls.Close():
                stream.close()
        responder.finish()


def open_dispatcher(args: dict[str, str]) -> Dispatcher:
    """`args` are the arguments of `initialize`."""
    forward_logs()
    if sum(group["count"] for group in json.loads(args["model_config"])["instance_group"]) != 1:
        raise SetupError(
            "A decoder must have exactly one instance, since a cancel has to reach the engine "
            "that holds the request. Set the count in its config.pbtxt to 1."
        )
    folder, settings = version_folder(args), read_settings(args)
    bind_to_own_cpus(settings)
    model = open_model(folder, settings, *open_companions(folder, settings.threads))
    return Dispatcher(DecoderService(model), model.description)
