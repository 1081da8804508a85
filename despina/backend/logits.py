"""The `<id>_logits` Triton model: the graph alone, with token ids in and logits out.

Most servers never call it, so its process imports nothing more until one does.
"""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import triton_python_backend_utils as pb_utils

if TYPE_CHECKING:
    from despina.backend.hosting import GraphHost
    from despina.backend.packed_host import PackedHost


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        inputs, outputs = open_host(Path(pb_utils.get_model_dir()), threads=None).tensors()
        for tensor in inputs:
            config.add_input(tensor)
        for tensor in outputs:
            config.add_output(tensor)
        return config

    def initialize(self, args: dict[str, str]) -> None:
        self._args = args

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        from despina.backend.triton_api import answer

        return answer(
            request, lambda feeds: self._host.run(feeds, request.requested_output_names())
        )

    @cached_property
    def _host(self) -> "GraphHost | PackedHost":
        from despina.backend.triton_api import configured_threads

        folder = Path(self._args["model_repository"]) / self._args["model_version"]
        return open_host(folder, configured_threads(self._args))


def open_host(folder: Path, threads: int | None) -> "GraphHost | PackedHost":
    from despina.backend.hosting import GraphHost, is_hosted
    from despina.backend.packed_host import PackedHost

    return (GraphHost if is_hosted(folder) else PackedHost)(folder, threads)
