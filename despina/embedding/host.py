"""Answers the encoder model's requests: texts or token ids in, their vectors out."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from despina.embedding.batcher import Batcher, Outcomes
from despina.embedding.encoder import TextEncoder
from despina.embedding.pooling import Vectors
from despina.embedding.runner import TokenizedInput
from despina.errors import RequestError, invalid
from despina.protocol.calls import Shaping
from despina.protocol.tensors import Tensors
from despina.settings import DecoderSettings
from despina.telemetry.record import Record

#: The optional inputs that go with each of the two ways to give a row.
_COMPANIONS = {"text_input": ["text_pair"], "input_ids": ["attention_mask", "token_type_ids"]}


@dataclass(eq=False)
class _Job:
    rows: list[TokenizedInput]
    record: Record | None
    vectors: dict[int, Vectors] = field(default_factory=dict)
    answer: Future[Tensors] = field(default_factory=Future)


class EncoderHost:
    def __init__(self, folder: Path, settings: DecoderSettings) -> None:
        self._encoder = encoder = TextEncoder(folder, settings)
        self._batcher = Batcher(encoder.encode, encoder.tokens_per_run, self._deliver)

    def submit(self, inputs: Tensors, record: Record | None = None) -> Future[Tensors]:
        """A request fails if any of its rows does."""
        job = _Job(self.read(inputs), record)
        self._batcher.add(job, job.rows)
        return job.answer

    def read(self, inputs: Tensors) -> list[TokenizedInput]:
        if ("text_input" in inputs) == ("input_ids" in inputs):
            raise invalid("Give exactly one of text_input and input_ids.")
        for main, companions in _COMPANIONS.items():
            for name in companions:
                if name in inputs and main not in inputs:
                    raise invalid(f"{name} goes with {main}. Leave it out.")
        num_rows = len(inputs["text_input" if "text_input" in inputs else "input_ids"])
        if not num_rows:
            raise invalid("Give at least one row.")
        return [self._read_row(inputs, index) for index in range(num_rows)]

    def close(self) -> None:
        self._batcher.close()

    def _read_row(self, inputs: Tensors, index: int) -> TokenizedInput:
        reader = self._encoder.reader
        name, limits = f"Row {index}", inputs.get("truncate_prompt_tokens")
        shaping = Shaping(
            truncate_prompt_tokens=None if limits is None else int(limits[index, 0]),
            add_special_tokens="text_input" in inputs,
        )
        if "input_ids" in inputs:
            ids, types = _unpadded(inputs, index)
            row = reader.read(ids, shaping, name)
            return TokenizedInput(row.ids, types[: len(row)])
        text = _text(inputs, "text_input", index)
        if "text_pair" in inputs:
            return reader.read_pair(text, _text(inputs, "text_pair", index), shaping, name)
        return reader.read(text, shaping, name)

    def _deliver(self, outcomes: Outcomes[_Job]) -> None:
        for job, outcome in outcomes.items():
            if isinstance(outcome, RequestError):
                job.answer.set_exception(outcome)
                continue
            job.vectors |= outcome.vectors
            if job.record:
                job.record.note_run(outcome.began_at, outcome.num_tokens)
            if outcome.is_last:
                job.answer.set_result(self._outputs(job))

    def _outputs(self, job: _Job) -> Tensors:
        vectors = [job.vectors[index] for index in range(len(job.rows))]
        answers = np.stack([self._encoder.activate(vector) for vector in vectors])
        counts = {"num_input_tokens": np.array([[len(row)] for row in job.rows], np.uint32)}
        if self._encoder.form.labels:
            return {"scores": answers, "logits": np.stack(vectors), **counts}
        return {"embedding": answers, **counts}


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
