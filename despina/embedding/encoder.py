"""A stored encoder, as the settings make it: its tokenizer, graph, pooling and head."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from despina.embedding.inputs import InputReader
from despina.embedding.pooling import ACTIVATIONS, Vectors, pool
from despina.embedding.runner import EncoderRunner, PackedRunner, PaddedRunner, TokenizedInput
from despina.errors import ErrorCode, RequestError, invalid
from despina.formats.embedding import HEAD_FOLDER, HEAD_INPUT, HEAD_OUTPUT, EncoderFormat
from despina.formats.manifest import GRAPH_FILE
from despina.runners.stock.local import LocalGraph
from despina.settings import DecoderSettings

_DEFAULT_TOKENS_PER_RUN = 1024


def configured_form(folder: Path, settings: DecoderSettings) -> EncoderFormat:
    form = EncoderFormat.read(folder)
    form.context_length = min(form.context_length, settings.max_model_len or form.context_length)
    return form.overridden(settings.pooler_config) if settings.pooler_config else form


class TextEncoder:
    def __init__(self, folder: Path, settings: DecoderSettings) -> None:
        """`folder` is the encoder's version folder."""
        self.form = form = configured_form(folder, settings)
        self.reader = InputReader(folder, form)
        self.tokens_per_run = settings.max_num_batched_tokens or _DEFAULT_TOKENS_PER_RUN
        self._runner = _open_runner(folder / GRAPH_FILE, form, settings)
        self._head = LocalGraph(folder / HEAD_FOLDER / GRAPH_FILE, 1) if form.head_width else None

    def encode(self, rows: Sequence[TokenizedInput]) -> list[Vectors | RequestError]:
        """Each row's vector, before its activation."""
        outcomes: dict[int, Vectors | RequestError] = {}
        for indices in self._runner.batches(rows, self.tokens_per_run):
            outcomes |= zip(indices, self._run([rows[index] for index in indices]), strict=True)
        return [outcomes[index] for index in range(len(rows))]

    def activate(
        self, vector: Vectors, is_wanted: bool | None = None, dimensions: int | None = None
    ) -> Vectors:
        """By default the model's files decide. A vector is activated again once it is cut."""
        if not (self.form.normalize if is_wanted is None else is_wanted):
            return vector[:dimensions]
        activation = ACTIVATIONS[self.form.activation]
        whole = activation(vector)
        return activation(whole[:dimensions]) if dimensions and dimensions < len(whole) else whole

    def _run(self, rows: list[TokenizedInput]) -> list[Vectors | RequestError]:
        try:
            outputs = self._runner.run(rows)
        except Exception as error:  # ONNX Runtime's errors share no narrower base class.
            if len(rows) == 1:
                return [invalid(f"The model cannot read an input: {error}")]
            return [outcome for row in rows for outcome in self._run([row])]
        return [self._to_vector(output) for output in outputs]

    def _to_vector(self, output: Vectors) -> Vectors | RequestError:
        vector = pool(output, self.form.pooling)
        if self._head:  # A row at a time, so that no other can change its arithmetic.
            vector = self._head.run({HEAD_INPUT: vector[None]}, [HEAD_OUTPUT])[0][0]
        if np.isfinite(vector).all():
            return vector[: self.form.vector_length]
        return RequestError(ErrorCode.INTERNAL, "The model gave NaN or infinity for an input.")


def _open_runner(graph: Path, form: EncoderFormat, settings: DecoderSettings) -> EncoderRunner:
    if form.is_packed:
        return PackedRunner(graph, settings, is_quantized=form.quantization != "none")
    imported = LocalGraph(graph, settings.threads)
    return PaddedRunner(imported, form.inputs, form.output, form.context_length, form.can_batch)
