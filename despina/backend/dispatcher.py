"""Routes each Triton request: to a gateway's stream, to a query, or to a direct generation."""

import hmac
import json
import os
from functools import partial
from typing import Any

from despina.backend.bls import open_logits_model
from despina.backend.direct_calls import DirectCalls
from despina.backend.direct_inputs import read_envelope
from despina.backend.responder import Responder
from despina.backend.streams import Streams, StreamSink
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
from despina.protocol.keys import SUPERVISOR_KEY
from despina.protocol.replies import Description, Status
from despina.serving.model import open_model
from despina.serving.service import DecoderService


class Dispatcher:
    """`receive` is only ever called by Triton's one execute thread."""

    def __init__(self, decoder: DecoderService, description: Description) -> None:
        self._decoder = decoder
        self._watch = Watch()
        self._direct_calls = DirectCalls(decoder, self._watch)
        self._streams = Streams(decoder, description, self._watch)

    def receive(self, request: Any) -> None:
        responder = Responder(request)
        try:
            inputs = inputs_of(request)
            if tensors.CALL in inputs:
                call = calls.decode_call(inputs[tensors.CALL][0])
                if isinstance(call, calls.SetKvBudget | calls.SaveCache):
                    _require_supervisor(request)
                self._serve_call(call, responder)
            else:
                self._direct_calls.receive(request, inputs, responder)
        except Exception as error:
            responder.send_error(as_request_error(error))

    def status(self) -> Status:
        return self._decoder.status()

    def close(self) -> None:
        self._watch.close()
        self._decoder.close()
        self._streams.close()

    def _serve_call(self, call: calls.Call, responder: Responder) -> None:
        match call:
            case calls.Open() | calls.Cancel() | calls.Close():
                self._streams.control(call, responder)
            case calls.Generate():
                self._streams.start(call, responder, partial(self._generate, call))
            case calls.Prefill() | calls.ReadBlocks() | calls.Finish():
                self._decoder.lend(call, responder.send_kv)
            case calls.Embed():
                raise invalid("This model writes text, and gives no embeddings.")
            case _:
                self._decoder.ask(call, lambda event: responder.send_events([event], final=True))

    def _generate(self, call: calls.Generate, stream: StreamSink) -> None:
        request = stream.last_request = call.whole_request(stream.last_request)
        self._decoder.generate(stream, call.id, request)


def _require_supervisor(request: Any) -> None:
    shown = str(read_envelope(request).parameters.get(SUPERVISOR_KEY))
    key = os.environ.get(SUPERVISOR_KEY)
    if not (key and hmac.compare_digest(ascii(shown), ascii(key))):
        raise RequestError(ErrorCode.FORBIDDEN, "Only despina serve itself may make this call.")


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
    model = open_model(folder, settings, open_logits_model(folder, settings.threads))
    return Dispatcher(DecoderService(model, folder.name), model.description)
