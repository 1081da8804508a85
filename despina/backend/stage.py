"""The `<id>_stage<N>` Triton model: some of a pipeline's layers. Only its decoder may call it."""

from functools import partial
from typing import Any

import numpy as np

from despina.backend.responder import Responder
from despina.backend.stand_in import start_stand_in
from despina.backend.triton_api import (
    bind_to_own_cpus,
    forward_logs,
    inputs_of,
    read_settings,
    version_folder,
)
from despina.errors import RequestError
from despina.protocol import tensors
from despina.runners.pipeline.host import StageHost
from despina.runners.pipeline.placement import Placement


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        start_stand_in()
        forward_logs()
        settings = read_settings(args)
        bind_to_own_cpus(settings)
        folder = version_folder(args)
        placement = Placement.read(folder)
        assert placement, "The supervisor lays one beside each stage."
        self._host = StageHost(settings, placement, args["model_name"])

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            responder, inputs = Responder(request), inputs_of(request)
            respond = partial(_respond, responder)
            if inputs:
                call, rows = (bytes(inputs.get(name, b"")) for name in (tensors.CALL, tensors.ROWS))
                self._host.receive(call, rows, respond)
            else:
                respond(self._host.report().model_dump_json().encode())

    def finalize(self) -> None:
        self._host.close()


def _respond(responder: Responder, outcome: bytes | RequestError) -> None:
    if isinstance(outcome, RequestError):
        responder.send_error(outcome)
    else:
        responder.send({tensors.ANSWER: np.frombuffer(outcome, np.uint8)}, final=True)
