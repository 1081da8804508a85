"""The `<id>` Triton model of a model that does not generate. `execute` only hands requests over."""

import json
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from despina.backend.direct_inputs import read_embedding_request, read_envelope
from despina.backend.responder import Responder
from despina.backend.stand_in import start_stand_in
from despina.backend.streams import Streams
from despina.backend.triton_api import forward_logs, inputs_of, read_settings, version_folder
from despina.backend.watch import Watch
from despina.errors import RequestError, invalid
from despina.formats.tasks import Task
from despina.protocol import calls, tensors
from despina.protocol.events import Failed, Reply
from despina.protocol.replies import Embeddings
from despina.protocol.status_line import StatusLine
from despina.protocol.tensors import Tensors, encoder_name
from despina.telemetry.record import Record

if TYPE_CHECKING:
    from despina.embedding.embedder import Embedder


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        tensors.declare(config, tensors.EMBEDDER_INPUTS, tensors.EMBEDDER_OUTPUTS)
        # A stored config may demand the gateway's call, which would shut out every other caller.
        for tensor in config.as_dict()["input"]:
            tensor["optional"] = True
        return config

    def initialize(self, args: dict[str, str]) -> None:
        # Not above, since Triton also imports this file only to complete the config.
        from despina.embedding.embedder import Embedder

        start_stand_in()
        forward_logs()
        folder = version_folder(args)
        settings = read_settings(args)
        self._embedder = Embedder(folder, settings)
        self._watch = Watch()
        self._streams = Streams(self._embedder, self._embedder.description, self._watch)
        self._status_line = StatusLine(args["model_name"], self._embedder.status)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            responder = Responder(request)
            try:
                self._receive(request, responder)
            except RequestError as error:
                responder.send_error(error)

    def _receive(self, request: Any, responder: Responder) -> None:
        embedder, inputs = self._embedder, inputs_of(request)
        if tensors.CALL not in inputs:
            self._serve_directly(request, inputs, responder)
            return
        match call := calls.decode_call(inputs[tensors.CALL][0]):
            case calls.Open() | calls.Cancel() | calls.Close():
                self._streams.control(call, responder)
            case calls.Embed():
                self._streams.start(call, responder, partial(embedder.start, call=call))
            case _:
                responder.send_events([_look_up(embedder, call)], final=True)

    def _serve_directly(self, request: Any, inputs: Tensors, responder: Responder) -> None:
        model, origin = self._embedder.description, calls.Origin(via="triton")
        try:
            origin = read_envelope(request).origin
            if model.task is not Task.EMBED:
                raise invalid(
                    f"This is {model.task.noun}. Call {encoder_name(model.model_id)} instead."
                )
            call, wanted = read_embedding_request(inputs)
        except RequestError as error:
            self._embedder.recorder.end(Record(origin), error.code)
            raise
        call.origin = origin
        self._embedder.embed(call).add_done_callback(partial(_respond_directly, responder, wanted))

    def finalize(self) -> None:
        self._status_line.close()
        self._watch.close()
        self._embedder.close()
        self._streams.close()


def _look_up(embedder: "Embedder", call: calls.Call) -> Reply | Failed:
    try:
        return Reply(type="reply", result=embedder.look_up(call))
    except RequestError as error:
        return Failed.of("", error)


def _respond_directly(
    responder: Responder, wanted: frozenset[str], answer: Future[Embeddings]
) -> None:
    try:
        result = answer.result()
    except RequestError as error:
        responder.send_error(error)
        return
    [vector] = result.as_floats()
    counts = {"num_input_tokens": result.prompt_tokens, "num_output_tokens": 0}
    outputs = {name: np.array([counts[name]], np.uint32) for name in wanted}
    responder.send(
        {"text_output": np.array([json.dumps(vector).encode()], object), **outputs}, final=True
    )
