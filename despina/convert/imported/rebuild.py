"""Treats an export as one more way to store a checkpoint, and builds our own graph from it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import ModelProto

from despina.convert.imported import files
from despina.convert.imported.checks import open_trial
from despina.convert.imported.hints import Hints
from despina.convert.imported.rewrite import NotRewritable
from despina.errors import SetupError
from despina.formats.manifest import GRAPH_FILE
from despina.models.architecture import read_architecture
from despina.models.build import write_graph
from despina.models.decoder import Decoder
from despina.models.readers.onnx import read_tensors
from despina.runners.direct import DirectBatch
from despina.runners.interface import Runner
from despina.runners.paged import PagedRunner
from despina.runners.stock.abilities import trial_token_ids
from despina.runners.stock.local import LocalGraph
from despina.runners.stock.signature import Array, RunnableGraph, Signature
from despina.settings import DecoderSettings
from despina.sources.settings import Quantization

#: Long enough for a wrong rope or a short window to show.
_TRIAL_TOKENS = 160
#: For any one logit, as fractions of the logits' spread.
_TOLERANCE, _FLOAT16_TOLERANCE = 0.005, 0.15


class Rebuilder:
    """Each method raises NotRewritable if the export is not the model that its config describes."""

    def __init__(
        self, model: ModelProto, path: Path, signature: Signature, hints: Hints, tokenizer: Path
    ) -> None:
        if not hints.config:
            raise NotRewritable("there is no config.json beside it or beside its tokenizer")
        if signature.hidden_states:
            raise NotRewritable("it was given hidden states of its own as an output")
        try:
            self.decoder: Decoder = read_architecture(hints.config, "its model")
        except SetupError as error:
            raise NotRewritable(_first_sentence(error)) from error
        self._tensors = read_tensors(model, path)
        self._signature = signature
        self._tokenizer = tokenizer
        self._tolerance = _FLOAT16_TOLERANCE if files.has_float16(model) else _TOLERANCE

    def write(self, quantization: Quantization, folder: Path) -> None:
        try:
            write_graph(
                self.decoder,
                self._tensors,
                "the graph",
                quantization,
                folder,
                tokenizer=self._tokenizer,
                data_file=files.REBUILT_DATA_FILE,
            )
        except SetupError as error:
            problem = f"its weights do not fit its config.json: {_first_sentence(error)}"
            raise NotRewritable(problem) from error

    def verify(self, original: Path, rebuilt: Path) -> None:
        """Compares the export with the unquantised graph that was written into `rebuilt`."""
        graph, switch = LocalGraph(original, threads=None), self.decoder.context_length
        if not self._agree(graph, rebuilt, switch):
            raise NotRewritable("its logits differ from those of the model in its config.json")
        # Rotation is relative, so a few tokens far out show which factors the export uses there.
        longest = self.decoder.long_context_length
        if longest and not self._agree(_Shifted(graph, self._signature, switch), rebuilt, longest):
            self.decoder = replace(self.decoder, long_context_length=None)

    def _agree(self, graph: RunnableGraph, rebuilt: Path, context_length: int) -> bool:
        length = min(_TRIAL_TOKENS, self.decoder.context_length)
        expected = _run(open_trial(graph, self._signature, length), length)
        settings = DecoderSettings(kv_cache_dtype="float32")
        found = _run(PagedRunner(rebuilt / GRAPH_FILE, settings, context_length), length)
        bound = self._tolerance * found.std()
        return found.shape == expected.shape and bool(np.abs(found - expected).max() <= bound)


class _Shifted:
    """A graph that is told that its tokens stand further on."""

    def __init__(self, graph: LocalGraph, signature: Signature, distance: int) -> None:
        self._graph, self._distance = graph, distance
        self._positions = {
            signature.inputs[role].name for role in signature.inputs if "position" in role
        }

    def run(self, feeds: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        shifted = {name: feeds[name] + self._distance for name in self._positions}
        return self._graph.run({**feeds, **shifted}, outputs)


def _run(runner: Runner, length: int) -> Array:
    """The logits after a prompt, and after one more token."""
    token_ids, batch = trial_token_ids(runner.info.num_logits, length).tolist(), DirectBatch(runner)
    return np.concatenate([batch.run([step]).logits for step in (token_ids[:-1], token_ids[-1:])])


def _first_sentence(error: SetupError) -> str:
    """The cause, without a cure that is meant for checkpoints."""
    return str(error).split(". ")[0]
