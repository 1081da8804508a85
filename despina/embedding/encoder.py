"""Answers a batch of the encoder's requests with as few runs of the graph as it can."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from despina.embedding.form import configured_form, tokens_per_run
from despina.embedding.inputs import InputReader
from despina.embedding.pooling import ACTIVATIONS, Vectors, pool
from despina.embedding.runner import EncoderRunner, PackedRunner, PaddedRunner, TokenizedInput
from despina.errors import ErrorCode, RequestError, invalid
from despina.formats.embedding import HEAD_FOLDER, HEAD_INPUT, HEAD_OUTPUT, EncoderFormat
from despina.formats.manifest import GRAPH_FILE
from despina.protocol.calls import Shaping
from despina.protocol.tensors import Tensors
from despina.runners.stock.local import LocalGraph
from despina.settings import DecoderSettings

#: The optional inputs that go with each of the two ways to give a row.
_COMPANIONS = {"text_input": ["text_pair"], "input_ids": ["attention_mask", "token_type_ids"]}


class TextEncoder:
    def __init__(self, folder: Path, settings: DecoderSettings) -> None:
        self._form = form = configured_form(folder, settings)
        self._reader = InputReader(folder, form)
        self._runner = _open_runner(folder / GRAPH_FILE, form, settings)
        self._head = LocalGraph(folder / HEAD_FOLDER / GRAPH_FILE, 1) if form.head_width else None
        self._tokens_per_run = tokens_per_run(settings)

    def read(self, inputs: Tensors) -> list[TokenizedInput]:
        """The tokens of each row of one request."""
        if ("text_input" in inputs) == ("input_ids" in inputs):
            raise invalid("Give exactly one of text_input and input_ids.")
        for main, companions in _COMPANIONS.items():
            for name in companions:
                if name in inputs and main not in inputs:
                    raise invalid(f"{name} goes with {main}. Leave it out.")
        num_rows = len(inputs["text_input" if "text_input" in inputs else "input_ids"])
        return [self._read_row(inputs, index) for index in range(num_rows)]

    def encode(self, rows: Sequence[TokenizedInput]) -> list[Vectors | RequestError]:
        """Each row's vector, before its activation."""
        outcomes: dict[int, Vectors | RequestError] = {}
        for indices in self._runner.batches(rows, self._tokens_per_run):
            outcomes |= zip(indices, self._run([rows[index] for index in indices]), strict=True)
        return [outcomes[index] for index in range(len(rows))]

    def respond(
        self, rows: Sequence[TokenizedInput], outcomes: Iterable[Vectors | RequestError]
    ) -> Tensors:
        """The output tensors of one request, which fails if any of its rows did."""
        form, vectors = self._form, []
        for outcome in outcomes:
            if isinstance(outcome, RequestError):
                raise outcome
            vectors.append(outcome)
        activate = ACTIVATIONS[form.activation] if form.normalize else np.asarray
        answers = np.stack([activate(vector) for vector in vectors])
        counts = {"num_input_tokens": np.array([[len(row)] for row in rows], np.uint32)}
        if form.labels:
            return {"scores": answers, "logits": np.stack(vectors), **counts}
        return {"embedding": answers, **counts}

    def run(self, feeds: Tensors, outputs: Sequence[str]) -> list[NDArray[Any]]:
        """One whole request, for a caller in this process."""
        rows = self.read(feeds)
        tensors = self.respond(rows, self.encode(rows))
        return [tensors[name] for name in outputs]

    def _read_row(self, inputs: Tensors, index: int) -> TokenizedInput:
        name, limits = f"Row {index}", inputs.get("truncate_prompt_tokens")
        shaping = Shaping(
            truncate_prompt_tokens=None if limits is None else int(limits[index, 0]),
            add_special_tokens="text_input" in inputs,
        )
        if "input_ids" in inputs:
            ids, types = _unpadded(inputs, index)
            row = self._reader.read(ids, shaping, name)
            return TokenizedInput(row.ids, types[: len(row)])
        text = _text(inputs, "text_input", index)
        if "text_pair" in inputs:
            return self._reader.read_pair(text, _text(inputs, "text_pair", index), shaping, name)
        return self._reader.read(text, shaping, name)

    def _run(self, rows: list[TokenizedInput]) -> list[Vectors | RequestError]:
        try:
            outputs = self._runner.run(rows)
        except Exception as error:  # ONNX Runtime's errors share no narrower base class.
            if len(rows) == 1:
                return [invalid(f"The model cannot read an input: {error}")]
            return [outcome for row in rows for outcome in self._run([row])]
        return [self._to_vector(output) for output in outputs]

    def _to_vector(self, output: Vectors) -> Vectors | RequestError:
        vector = pool(output, self._form.pooling)
        if self._head:  # A row at a time, so that no other can change its arithmetic.
            vector = self._head.run({HEAD_INPUT: vector[None]}, [HEAD_OUTPUT])[0][0]
        if np.isfinite(vector).all():
            return vector[: self._form.vector_length]
        return RequestError(ErrorCode.INTERNAL, "The model gave NaN or infinity for an input.")


def _open_runner(graph: Path, form: EncoderFormat, settings: DecoderSettings) -> EncoderRunner:
    if form.is_packed:
        return PackedRunner(graph, settings, is_quantized=form.quantization != "none")
    imported = LocalGraph(graph, settings.threads)
    return PaddedRunner(imported, form.inputs, form.output, form.context_length, form.can_batch)


def _text(inputs: Tensors, name: str, index: int) -> str:
    try:
        return str(inputs[name][index, 0].decode())
    except UnicodeDecodeError:
        raise invalid(f"{name} must be UTF-8.") from None


def _unpadded(inputs: Tensors, index: int) -> tuple[list[int], list[int]]:
    """A row's ids, and their types if any were given."""
    ids = inputs["input_ids"]
    for name in _COMPANIONS["input_ids"]:
        if inputs.get(name, ids).shape != ids.shape:
            raise invalid(f"{name} must have the shape of input_ids.")
    is_real = inputs["attention_mask"][index] != 0 if "attention_mask" in inputs else slice(None)
    types = inputs["token_type_ids"][index][is_real].tolist() if "token_type_ids" in inputs else []
    if min(types, default=0) < 0:
        raise invalid("token_type_ids must not be negative.")
    return ids[index][is_real].tolist(), types
