"""The `<id>_encoder` Triton model. Triton's dynamic batcher gathers each `execute`'s requests."""

import json
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from despina.backend.triton_api import failure, inputs_of, read_settings, success
from despina.embedding.encoder import Encoder, Row
from despina.embedding.pooling import Vectors
from despina.errors import RequestError


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        folder = Path(args["model_repository"]) / args["model_version"]
        self._encoder = Encoder(folder, read_settings(json.loads(args["model_config"])))

    def execute(self, requests: list[Any]) -> list[Any]:
        responses: dict[int, Any] = {}
        rows: dict[int, list[Row]] = {}
        for index, request in enumerate(requests):
            try:
                rows[index] = self._encoder.read(inputs_of(request))
            except Exception as error:  # One that escaped would fail the other requests as well.
                responses[index] = failure(error)
        outcomes = iter(self._encoder.encode([row for own in rows.values() for row in own]))
        for index, own in rows.items():
            responses[index] = _response(own, list(islice(outcomes, len(own))))
        return [responses[index] for index in range(len(requests))]


def _response(rows: list[Row], outcomes: Sequence[Vectors | RequestError]) -> Any:
    vectors = []
    for outcome in outcomes:
        if isinstance(outcome, RequestError):
            return failure(outcome)
        vectors.append(outcome)
    counts = np.array([[len(row)] for row in rows], np.uint32)
    return success({"embedding": np.stack(vectors), "num_input_tokens": counts})
