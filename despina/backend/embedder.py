"""The `<id>` Triton model of an embedding model. `execute` only hands the gateway's calls over."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from despina.backend.bls import BlsModel
from despina.backend.responder import Responder
from despina.backend.triton_api import forward_logs, read_settings
from despina.embedding.embedder import Embedder
from despina.errors import RequestError
from despina.formats.manifest import Header
from despina.protocol.calls import decode_call
from despina.protocol.events import Event
from despina.protocol.tensors import encoder_name


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        forward_logs()
        folder = Path(args["model_repository"]) / args["model_version"]
        settings = read_settings(json.loads(args["model_config"]))
        encoder = BlsModel(encoder_name(Header.read(folder).model_id), "encoder")
        self._embedder = Embedder(folder, settings, encoder)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            responder = Responder(request)
            try:
                call = decode_call(request.inputs()[0].as_numpy()[0])
            except RequestError as error:
                responder.send_error(error)
            else:
                self._embedder.answer(call, partial(_respond, responder))

    def finalize(self) -> None:
        self._embedder.close()


def _respond(responder: Responder, event: Event) -> None:
    responder.send_events([event], final=True)
