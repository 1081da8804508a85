"""Answers a batch of the encoder's requests with as few runs of the graph as it can."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from despina.embedding.form import configured_form, tokens_per_run
from despina.embedding.inputs import InputReader
from despina.embedding.pooling import Vectors, pool
from despina.errors import ErrorCode, RequestError, invalid
from despina.formats.manifest import GRAPH_FILE
from despina.protocol.calls import Shaping
from despina.runners.encoder import EncoderRunner
from despina.settings import DecoderSettings

Row = list[int]
Tensors = Mapping[str, NDArray[Any]]

#: A row is padded to a multiple of this, and never to suit its neighbours, which so cannot change
#: its arithmetic.
_LENGTH_STEP = 4


class Encoder:
    def __init__(self, folder: Path, settings: DecoderSettings) -> None:
        self._form = form = configured_form(folder, settings)
        self._reader = InputReader(folder, form)
        graph = folder / GRAPH_FILE
        self._runner = EncoderRunner(graph, form.inputs, form.output, settings.threads)
        self._tokens_per_run = tokens_per_run(settings)

    def read(self, inputs: Tensors) -> list[Row]:
        """The tokens of each row of one request."""
        if ("text_input" in inputs) == ("input_ids" in inputs):
            raise invalid("Give exactly one of text_input and input_ids.")
        is_text = "text_input" in inputs
        givens: Sequence[str | Row] = _texts(inputs) if is_text else _token_ids(inputs)
        limits = inputs.get("truncate_prompt_tokens")
        rows = []
        for index, given in enumerate(givens):
            limit = None if limits is None else int(limits[index, 0])
            shaping = Shaping(truncate_prompt_tokens=limit, add_special_tokens=is_text)
            rows.append(self._reader.read(given, shaping, f"Row {index}"))
        return rows

    def encode(self, rows: Sequence[Row]) -> list[Vectors | RequestError]:
        outcomes: dict[int, Vectors | RequestError] = {}
        for length, indices in self._plan_runs(rows):
            outcomes |= zip(indices, self._run([rows[i] for i in indices], length), strict=True)
        return [outcomes[index] for index in range(len(rows))]

    def respond(self, rows: Sequence[Row], outcomes: Iterable[Vectors | RequestError]) -> Tensors:
        """The output tensors of one request, which fails if any of its rows did."""
        vectors = []
        for outcome in outcomes:
            if isinstance(outcome, RequestError):
                raise outcome
            vectors.append(outcome)
        counts = np.array([[len(row)] for row in rows], np.uint32)
        return {"embedding": np.stack(vectors), "num_input_tokens": counts}

    def run(self, feeds: Tensors, outputs: Sequence[str]) -> list[NDArray[Any]]:
        """One whole request, for a caller in this process."""
        rows = self.read(feeds)
        tensors = self.respond(rows, self.encode(rows))
        return [tensors[name] for name in outputs]

    def _plan_runs(self, rows: Sequence[Row]) -> Iterator[tuple[int, list[int]]]:
        step = _LENGTH_STEP if self._form.can_batch else 1
        by_length = defaultdict(list)
        for index, row in enumerate(rows):
            by_length[min(len(row) + -len(row) % step, self._form.context_length)].append(index)
        for length, indices in by_length.items():
            size = max(1, self._tokens_per_run // length) if self._form.can_batch else 1
            for start in range(0, len(indices), size):
                yield length, indices[start : start + size]

    def _run(self, rows: list[Row], length: int) -> list[Vectors | RequestError]:
        try:
            outputs = self._runner.run(rows, length)
        except Exception as error:  # ONNX Runtime's errors share no narrower base class.
            if len(rows) == 1:
                return [invalid(f"The model cannot read an input: {error}")]
            return [outcome for row in rows for outcome in self._run([row], length)]
        return [_finite(pool(output, self._form)) for output in outputs]


def _texts(inputs: Tensors) -> Sequence[str]:
    if "attention_mask" in inputs:
        raise invalid("attention_mask goes with input_ids. Leave it out.")
    try:
        return [text.decode() for text in inputs["text_input"][:, 0]]
    except UnicodeDecodeError:
        raise invalid("text_input must be UTF-8.") from None


def _token_ids(inputs: Tensors) -> Sequence[Row]:
    input_ids = inputs["input_ids"]
    mask = inputs.get("attention_mask", np.ones_like(input_ids))
    if mask.shape != input_ids.shape:
        raise invalid("attention_mask must have the shape of input_ids.")
    return [row[is_real != 0].tolist() for row, is_real in zip(input_ids, mask, strict=True)]


def _finite(vector: Vectors) -> Vectors | RequestError:
    if np.isfinite(vector).all():
        return vector
    return RequestError(ErrorCode.INTERNAL, "The model gave NaN or infinity for an input.")
