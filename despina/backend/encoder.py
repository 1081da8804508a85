"""The `<id>_encoder` Triton model. Triton's dynamic batcher gathers each `execute`'s requests."""

from itertools import islice
from typing import Any

from despina.backend.triton_api import failure, inputs_of, read_settings, success, version_folder
from despina.embedding.encoder import TextEncoder
from despina.embedding.runner import TokenizedInput
from despina.errors import RequestError


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        folder = version_folder(args)
        self._encoder = TextEncoder(folder, read_settings(args))

    def execute(self, requests: list[Any]) -> list[Any]:
        responses: dict[int, Any] = {}
        rows: dict[int, list[TokenizedInput]] = {}
        for index, request in enumerate(requests):
            try:
                rows[index] = self._encoder.read(inputs_of(request))
            except Exception as error:  # One that escaped would fail the other requests as well.
                responses[index] = failure(error)
        outcomes = iter(self._encoder.encode([row for own in rows.values() for row in own]))
        for index, own in rows.items():
            own_outcomes = list(islice(outcomes, len(own)))
            try:
                responses[index] = success(self._encoder.respond(own, own_outcomes))
            except RequestError as error:
                responses[index] = failure(error)
        return [responses[index] for index in range(len(requests))]
