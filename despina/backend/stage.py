"""The `<id>_stage<N>` Triton model: some of a pipeline's layers. Only its decoder may call it."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from despina.backend.triton_api import (
    Tensors,
    answer,
    bind_to_own_cpus,
    forward_logs,
    read_settings,
)
from despina.protocol import tensors
from despina.runners.pipeline.host import StageHost
from despina.runners.pipeline.placement import Placement


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        forward_logs()
        settings = read_settings(json.loads(args["model_config"]))
        bind_to_own_cpus(settings)
        folder = Path(args["model_repository"]) / args["model_version"]
        placement = Placement.read(folder)
        assert placement, "The supervisor lays one beside each stage."
        self._host = StageHost(settings, placement, args["model_name"])

    def execute(self, requests: list[Any]) -> list[Any]:
        return [answer(request, self._run) for request in requests]

    def finalize(self) -> None:
        self._host.close()

    def _run(self, inputs: Tensors) -> Tensors:
        if inputs:
            call, rows = (bytes(inputs.get(name, b"")) for name in (tensors.CALL, tensors.ROWS))
            reply = self._host.answer(call, rows)
        else:
            reply = self._host.report().model_dump_json().encode()
        return {tensors.ANSWER: np.frombuffer(reply, np.uint8)}
