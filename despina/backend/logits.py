"""The `<id>_logits` Triton model: the graph alone, with token ids in and logits out.

Most servers never call it, so its process imports nothing more until one does.
"""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import triton_python_backend_utils as pb_utils

from despina.backend.stand_in import start_stand_in
from despina.formats.imported import is_imported

if TYPE_CHECKING:
    from despina.backend.deferred import DeferredAnswers
    from despina.backend.logits_hosts import GraphHost, PackedHost

# A packed graph's tensors, which are named as in an Optimum export.
_MATRIX = {"data_type": "TYPE_INT64", "dims": [-1, -1]}
_INPUTS: list[dict[str, Any]] = [
    {**_MATRIX, "name": "input_ids"},
    {**_MATRIX, "name": "attention_mask", "optional": True},
    {**_MATRIX, "name": "position_ids", "optional": True},
    {**_MATRIX, "name": "num_logits_to_keep", "optional": True, "dims": [1]},
]
_OUTPUTS: list[dict[str, Any]] = [{"name": "logits", "data_type": "TYPE_FP32", "dims": [-1] * 3}]


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        inputs, outputs = _INPUTS, _OUTPUTS
        if is_imported(folder := Path(pb_utils.get_model_dir())):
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
