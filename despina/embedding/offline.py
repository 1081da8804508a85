"""An embedder outside Triton, which takes any number of inputs and waits for their answers."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from despina.embedding.embedder import Embedder
from despina.embedding.pooling import Vectors
from despina.errors import RequestError, invalid, refusing_invalid
from despina.formats.tasks import Task
from despina.protocol import calls
from despina.protocol.limits import MAX_EMBEDDED_INPUTS
from despina.settings import DecoderSettings

#: Few enough that texts of any length stay within the limits of one call.
_TEXTS_PER_CALL = MAX_EMBEDDED_INPUTS // 64


@dataclass(frozen=True, slots=True)
class Classification:
    #: The likeliest.
    label: str
    #: By label, in the model's order.
    probs: dict[str, float]


class OfflineEmbedder:
    """`options` are the fields of `Shaping`, and those that a method names."""

    def __init__(self, folder: Path, settings: DecoderSettings) -> None:
        self._embedder = Embedder(folder, settings)

    def embed(self, inputs: list[Any], dimensions: int | None = None, **options: Any) -> Vectors:
        return self._rows(inputs, options, dimensions=dimensions)

    def score(
        self,
        queries: list[str],
        documents: list[str],
        use_activation: bool | None = None,
        max_tokens_per_doc: int | None = None,
        **options: Any,
    ) -> Vectors:
        """With an embedding model, a pair's score is the cosine of its two vectors."""
        if len(queries) not in (1, len(documents)):
            raise invalid(
                f"There are {len(queries)} queries and {len(documents)} documents. Give one "
                "query, or one for each document."
            )
        if not all(isinstance(text, str) for text in (*queries, *documents)):
            raise invalid("Queries and documents must be texts.")
        if not documents:
            return np.empty(0, np.float32)
        if max_tokens_per_doc and options.get("truncate_prompt_tokens") is None:
            options["truncate_prompt_tokens"] = -1
        cut: dict[str, Any] = {"max_text_tokens": max_tokens_per_doc or None}
        if self._embedder.description.task is Task.EMBED:
            return _cosines(self._rows(queries, options), self._rows(documents, options, **cut))
        each = queries * (len(documents) // len(queries))
        return self._rows(documents, options, each, use_activation=use_activation, **cut)[:, 0]

    def classify(
        self, inputs: list[Any], use_activation: bool | None = None, **options: Any
    ) -> list[Classification]:
        labels = self._embedder.description.labels
        return [
            Classification(labels[row.argmax()], dict(zip(labels, row.tolist(), strict=True)))
            for row in self._rows(inputs, options, use_activation=use_activation)
        ]

    def close(self) -> None:
        self._embedder.close()

    def _rows(
        self,
        inputs: list[Any],
        shaping: Mapping[str, Any],
        queries: Sequence[str] = (),
        **fields: Any,
    ) -> Vectors:
        vectors = []
        for start in range(0, len(inputs), _TEXTS_PER_CALL):
            part = slice(start, start + _TEXTS_PER_CALL)
            given = {"inputs": inputs[part], "queries": queries[part], "shaping": shaping}
            with refusing_invalid():
                call = calls.Embed.model_validate(given | fields, extra="forbid")
            try:
                vectors += self._embedder.embed(call).result().vectors
            except RequestError as error:
                place = f"Counting from text {start}: " if start else ""
                raise RequestError(error.code, place + error.message, error.param) from None
        rows = [np.frombuffer(base64.b64decode(each), np.float32) for each in vectors]
        return np.stack(rows) if rows else np.empty((0, 0), np.float32)


def _cosines(first: Vectors, second: Vectors) -> Vectors:
    left, right = first.astype(np.float64), second.astype(np.float64)
    lengths = np.linalg.norm(left, axis=1) * np.linalg.norm(right, axis=1)
    cosines: Vectors = ((left * right).sum(1) / np.where(lengths, lengths, 1)).astype(np.float32)
    return cosines
