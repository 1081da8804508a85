"""The `<id>_vision` Triton model, for other services. It opens the graph on first use."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from despina.backend.deferred import DeferredAnswers
from despina.backend.stand_in import start_stand_in
from despina.backend.triton_api import read_settings, version_folder
from despina.protocol import tensors

if TYPE_CHECKING:
    from despina.media.host import VisionHost


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        tensors.declare(config, tensors.VISION_INPUTS, tensors.VISION_OUTPUTS)
        return config

    def initialize(self, args: dict[str, str]) -> None:
        start_stand_in()
        self._folder, self._settings = version_folder(args), read_settings(args)
        self._answers = DeferredAnswers(
            lambda asked: self._host.run(asked.is_cancelled, asked.inputs)
        )

    def execute(self, requests: list[Any]) -> None:
        self._answers.take(requests)

    def finalize(self) -> None:
        self._answers.close()

    @cached_property
    def _host(self) -> "VisionHost":
        from despina.media.host import VisionHost

        return VisionHost(self._folder, self._settings)
