"""The `<id>_encoder` Triton model, for other services. It opens the graph on first use."""

from typing import TYPE_CHECKING, Any

from despina.backend.deferred import Asked, DeferredAnswers
from despina.backend.stand_in import start_stand_in
from despina.backend.triton_api import read_settings, version_folder

if TYPE_CHECKING:
    from concurrent.futures import Future

    from despina.embedding.host import EncoderHost
    from despina.protocol.tensors import Tensors


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        start_stand_in()
        self._folder, self._settings = version_folder(args), read_settings(args)
        self._host: EncoderHost | None = None
        self._answers = DeferredAnswers(self._serve)

    def execute(self, requests: list[Any]) -> None:
        self._answers.take(requests)

    def finalize(self) -> None:
        self._answers.close()
        if self._host:
            self._host.close()

    def _serve(self, asked: Asked) -> "Future[Tensors]":
        from despina.embedding.host import EncoderHost

        self._host = self._host or EncoderHost(self._folder, self._settings)
        return self._host.submit(asked.inputs)
