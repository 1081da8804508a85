"""The `<id>_logits` Triton model: the graph alone, with token ids in and logits out."""

from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from despina.backend.hosting import GraphHost, is_hosted
from despina.backend.packed_host import PackedHost
from despina.backend.triton_api import answer, configured_threads


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        inputs, outputs = _host(Path(pb_utils.get_model_dir()), threads=None).tensors()
        for tensor in inputs:
            config.add_input(tensor)
        for tensor in outputs:
            config.add_output(tensor)
        return config

    def initialize(self, args: dict[str, str]) -> None:
        folder = Path(args["model_repository"]) / args["model_version"]
        self._host = _host(folder, configured_threads(args))

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        return answer(
            request, lambda feeds: self._host.run(feeds, request.requested_output_names())
        )


def _host(folder: Path, threads: int | None) -> GraphHost | PackedHost:
    return (GraphHost if is_hosted(folder) else PackedHost)(folder, threads)
