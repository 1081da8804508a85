"""The `<id>_logits` Triton model: the graph alone, with token ids in and logits out.

Most servers never call it, so its process imports nothing more until one does.
"""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import triton_python_backend_utils as pb_utils

from despina.backend.stand_in import start_stand_in
from despina.formats.imported import is_imported
from despina.protocol import tensors

if TYPE_CHECKING:
    from despina.backend.deferred import DeferredAnswers
    from despina.backend.logits_hosts import GraphHost, PackedHost


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        if not is_imported(folder := Path(pb_utils.get_model_dir())):
            tensors.declare(config, tensors.LOGITS_INPUTS, tensors.LOGITS_OUTPUTS)
            return config
        from despina.backend.logits_hosts import GraphHost

        inputs, outputs = GraphHost(folder).tensors()
        for tensor in inputs:
            config.add_input(tensor)
        for tensor in outputs:
            config.add_output(tensor)
        return config

    def initialize(self, args: dict[str, str]) -> None:
        start_stand_in()
        self._args = args
        self._answers: DeferredAnswers | None = None

    def execute(self, requests: list[Any]) -> None:
        from despina.backend.deferred import DeferredAnswers

        self._answers = self._answers or DeferredAnswers(
            lambda asked: self._host.run(asked.inputs, asked.outputs)
        )
        self._answers.take(requests)

    def finalize(self) -> None:
        if self._answers:
            self._answers.close()

    @cached_property
    def _host(self) -> "GraphHost | PackedHost":
        from despina.backend.logits_hosts import open_host
        from despina.backend.triton_api import configured_threads, version_folder

        return open_host(version_folder(self._args), configured_threads(self._args))
