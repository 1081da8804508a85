"""Samples of what each matrix is multiplied with, for the 4-bit quantiser.

A few thousand tokens of text follow the graph as it is written. When a matrix asks for its inputs,
only the nodes since the last known values are run, so at most one layer's weights are in memory.
Those nodes are already rounded, so each matrix is fitted to the inputs that it will really get.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray
from tokenizers import Tokenizer

from despina.models.writer import GraphWriter
from despina.protocol.step import Floats
from despina.runners.paged.probe import ProbeText, probe

#: Prose, chat, code, mathematics and several languages, written by a model.
_PASSAGES = Path(__file__).with_suffix(".txt")
_MAX_PASSAGE_TOKENS = 256
#: Every expert is also shown this many tokens that may not have chosen it, at this weight.
_BORROWED_TOKENS, _BORROWED_WEIGHT = 512, 0.4


def read_text(tokenizer: Path, vocab_size: int, hidden_size: int, context_length: int) -> ProbeText:
    encode = Tokenizer.from_file(tokenizer).compile().encode
    passages = _PASSAGES.read_text(encoding="utf-8").split("\n---\n")
    length = min(_MAX_PASSAGE_TOKENS, context_length)
    # A tokenizer may have a few tokens that its model lacks.
    sequences = [[each % vocab_size for each in encode(text).ids[:length]] for text in passages]
    return ProbeText(list(filter(None, sequences)), hidden_size)


class Calibration:
    def __init__(self, writer: GraphWriter, text: ProbeText) -> None:
        self._writer = writer
        self._text = text
        self._in_layer: dict[str, NDArray[Any]] = {}
        #: They are on disk. Earlier ones are read again by layers that share keys and values.
        self.layer_outputs: list[str] = []

    def values(self, *names: str) -> list[NDArray[Any]]:
        """Tensors of the graph so far, each with a row for every token."""
        if missing := [name for name in names if name not in self._in_layer]:
            known = {*self._in_layer, *self.layer_outputs}
            model, path = self._writer.model(), self._writer.flush()
            self._in_layer |= probe(model, path, self._text, missing, known, self._read)
        return [self._in_layer[name] for name in names]

    def end_layer(self, output: str) -> None:
        [rows] = self.values(output)
        rows.astype(bfloat16).tofile(self._file(len(self.layer_outputs)))
        self.layer_outputs.append(output)
        self._in_layer.clear()

    def _read(self, name: str) -> NDArray[Any]:
        if name in self._in_layer:
            return self._in_layer[name]
        rows = np.fromfile(self._file(self.layer_outputs.index(name)), bfloat16)
        return rows.reshape(-1, self._text.hidden_size).astype(np.float32)

    def _file(self, layer: int) -> Path:
        return self._writer.folder / f"layer.{layer}"


def tokens_of_experts(
    shares: Floats, ids: NDArray[np.int32], num_experts: int
) -> Iterator[tuple[NDArray[np.intp], Floats]]:
    """For each expert, the tokens to fit it to, and a column with the weight of each.

    The borrowed tokens count for little beside a busy expert's own. For one that the text hardly
    reached, they stand in for what it will be given.
    """
    borrowed = np.zeros(len(ids), np.float32)
    borrowed[:: max(1, len(ids) // _BORROWED_TOKENS)] = _BORROWED_WEIGHT
    shares = np.abs(shares) / (np.abs(shares).mean() or 1)
    for expert in range(num_experts):
        weights = np.maximum((shares * (ids == expert)).sum(axis=1), borrowed)
        tokens = np.flatnonzero(weights)
        yield tokens, weights[tokens, None]
