"""Samples of what each linear module is given, for the 4-bit quantiser.

No text comes with the package. The model writes its own at 8 bits, starting from random tokens,
so the samples suit whatever languages it knows.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16
from tqdm import trange

from despina.protocol.step import Floats
from despina.runners.direct import DirectBatch
from despina.runners.paged import PagedRunner
from despina.settings import DecoderSettings

_NUM_SEQUENCES = 32
_LENGTH = 64


@dataclass(frozen=True)
class Samples:
    """On disk, since for a large model they take gigabytes. Each token is a row."""

    file: Path
    columns: Mapping[str, slice]

    def inputs_of(self, module: str) -> Floats:
        width = max(columns.stop for columns in self.columns.values())
        table = np.memmap(self.file, bfloat16, "r").reshape(-1, width)
        return np.array(table[:, self.columns[module]], np.float32)


def collect_samples(probe: Path, columns: Mapping[str, slice], context_length: int) -> Samples:
    """`probe` is a graph whose hidden states are every module's input, at those `columns`."""
    length = min(_LENGTH, context_length)
    runner = PagedRunner(probe, DecoderSettings(), length)
    random = np.random.default_rng(0)
    first_tokens = random.integers(runner.info.num_logits, size=_NUM_SEQUENCES).tolist()
    # A hybrid's states are large, so the pool may hold only some of the sequences at once.
    layout = runner.kv.layout
    at_once = max(1, layout.budget_bytes // layout.peak_bytes(length, length))
    samples = Samples(probe.with_name("samples"), columns)
    with samples.file.open("wb") as file:
        for start in range(0, _NUM_SEQUENCES, at_once):
            batch, tokens = DirectBatch(runner), first_tokens[start : start + at_once]
            for _ in trange(length, desc="Calibrating", disable=None, delay=1):
                result = batch.run([[token] for token in tokens], wants_hidden_states=True)
                assert result.hidden_states is not None
                file.write(result.hidden_states.astype(bfloat16).tobytes())
                tokens = _draw(result.logits, random)
    return samples


def _draw(logits: Floats, random: np.random.Generator) -> list[int]:
    totals = np.exp(logits - logits.max(axis=1, keepdims=True)).cumsum(axis=1)
    thresholds = random.random((len(totals), 1)) * totals[:, -1:]
    return [int(token) for token in (totals < thresholds).sum(axis=1)]
