"""The `<id>_vision` Triton model, for other services. It opens the graph on first use."""

import time
from functools import cached_property
from typing import TYPE_CHECKING, Any

from despina.backend.deferred import Asked, DeferredAnswers
from despina.backend.stand_in import start_stand_in
from despina.backend.triton_api import forward_logs, read_settings, version_folder
from despina.protocol import tensors
from despina.telemetry.recorder import Recorder

if TYPE_CHECKING:
    from despina.media.host import VisionHost


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        tensors.declare(config, tensors.VISION_INPUTS, tensors.VISION_OUTPUTS)
        return config

    def initialize(self, args: dict[str, str]) -> None:
        start_stand_in()
        forward_logs()
        self._folder, self._settings = version_folder(args), read_settings(args)
        self._recorder = Recorder(args["model_name"], args["model_version"], self._settings)
        self._answers = DeferredAnswers(self._serve, self._recorder)

    def execute(self, requests: list[Any]) -> None:
        self._answers.take(requests)

    def finalize(self) -> None:
        self._answers.close()
        self._recorder.close()

    def _serve(self, asked: Asked) -> tensors.Tensors:
        began_at = time.monotonic()
        outputs = self._host.run(asked.is_cancelled, asked.inputs)
        num_entries, tokens_per_entry, _ = outputs["image_embeds"].shape
        asked.record.note_run(began_at, num_entries * tokens_per_entry)
        return outputs

    @cached_property
    def _host(self) -> "VisionHost":
        from despina.media.host import VisionHost

        return VisionHost(self._folder, self._settings)
