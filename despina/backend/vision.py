"""The `<id>_vision` Triton model: the vision encoder, for its decoder and for other services."""

from functools import partial
from pathlib import Path
from typing import Any

from despina.backend.triton_api import answer, configured_threads
from despina.protocol import tensors


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        tensors.declare(config, tensors.VISION_INPUTS, tensors.VISION_OUTPUTS)
        return config

    def initialize(self, args: dict[str, str]) -> None:
        # Not above, since Triton also imports this file only to complete the config.
        from despina.vision.host import VisionHost

        folder = Path(args["model_repository"]) / args["model_version"]
        self._host = VisionHost(folder, configured_threads(args))

    def execute(self, requests: list[Any]) -> list[Any]:
        return [answer(each, partial(self._host.run, each.is_cancelled)) for each in requests]
