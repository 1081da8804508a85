"""The `<id>` Triton model of a model that does not generate. `execute` only hands requests over."""

import json
from functools import partial
from typing import Any

import numpy as np

from despina.backend.bls import BlsModel
from despina.backend.direct_inputs import read_embedding_request
from despina.backend.responder import Responder
from despina.backend.triton_api import forward_logs, inputs_of, read_settings, version_folder
from despina.errors import RequestError, invalid
from despina.formats.manifest import Header
from despina.formats.tasks import Task
from despina.protocol import tensors
from despina.protocol.calls import decode_call
from despina.protocol.events import Event, Failed, Reply
from despina.protocol.replies import Embeddings
from despina.protocol.status_line import StatusLine
from despina.protocol.tensors import Tensors, encoder_name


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

        forward_logs()
        folder = version_folder(args)
        settings = read_settings(args)
        header = Header.read(folder)
        self._task, self._encoder_name = header.task, encoder_name(header.model_id)
        self._embedder = Embedder(
            folder, settings, BlsModel(self._encoder_name, int(folder.name), "encoder")
        )
        self._status_line = StatusLine(args["model_name"], self._embedder.status)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            responder = Responder(request)
            try:
                self._receive(inputs_of(request), responder)
            except RequestError as error:
                responder.send_error(error)

    def _receive(self, inputs: Tensors, responder: Responder) -> None:
        if tensors.CALL in inputs:
            call = decode_call(inputs[tensors.CALL][0])
            self._embedder.answer(call, lambda event: responder.send_events([event], final=True))
        else:
            if self._task is not Task.EMBED:
                raise invalid(f"This is {self._task.noun}. Call {self._encoder_name} instead.")
            embed, wanted = read_embedding_request(inputs)
            self._embedder.answer(embed, partial(_respond_directly, responder, wanted))

    def finalize(self) -> None:
        self._status_line.close()
        self._embedder.close()


def _respond_directly(responder: Responder, wanted: frozenset[str], event: Event) -> None:
    match event:
        case Failed():
            responder.send_error(event.as_error())
        case Reply(result=Embeddings(prompt_tokens=num_tokens) as result):
            [vector] = result.as_floats()
            counts = {"num_input_tokens": num_tokens, "num_output_tokens": 0}
            outputs = {name: np.array([counts[name]], np.uint32) for name in wanted}
            text = np.array([json.dumps(vector).encode()], object)
            responder.send({"text_output": text, **outputs}, final=True)
