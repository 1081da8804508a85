"""4-bit rounding that keeps a matrix's outputs close, rather than each of its weights.

Columns are rounded from the last to the first, and each makes up for the errors so far, as far as
their inputs move with its own. This is the idea of GPTQ. With `inputs.T @ inputs = L @ L.T`, the
outputs' squared error is `|errors @ L|^2`. Since L is triangular, the term that a column adds to
that sum holds only its own error and those already made, so it can aim to cancel them.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from despina.models.quantization.rtn import (
    Format,
    Quantized,
    reciprocal,
    round_to_levels,
    search_scales,
)
from despina.protocol.step import Floats

#: Errors are made up for within this many columns, which keeps the cost linear in the weights.
_GROUP_SIZE = 512
#: With this many samples, how columns move together is trusted as much as that they do not.
_FEW_SAMPLES = 400


class Samples(NamedTuple):
    """What some rows of a matrix, such as one expert's, are multiplied with."""

    inputs: Floats
    num_rows: int


def round_rows(
    chunks: Iterable[Floats], samples: Iterable[Samples], form: Format
) -> Iterator[Quantized]:
    """Both go through the matrix from top to bottom, and no chunk is part of two `samples`."""
    chunks = iter(chunks)
    for inputs, num_rows in samples:
        rounding = Gptq(inputs, form)
        while num_rows:
            rows = next(chunks)
            num_rows -= len(rows)
            yield rounding(rows)


class Gptq:
    def __init__(self, inputs: Floats, form: Format) -> None:
        """`inputs` has one row for each sample of what the matrix is multiplied with."""
        self._form = form
        self._factors = {
            start: _cholesky(inputs[:, start : start + _GROUP_SIZE], form)
            for start in range(0, inputs.shape[1], _GROUP_SIZE)
        }

    def __call__(self, rows: Floats) -> Quantized:
        columns = np.ascontiguousarray(self._form.arrange(rows).T)
        groups = [
            _round_group(columns[start : start + len(factor)], factor, self._form.block_size)
            for start, factor in self._factors.items()
        ]
        levels, scales = (np.concatenate(part).T for part in zip(*groups, strict=True))
        return Quantized.pack(levels, scales, bits=4)


def _cholesky(inputs: Floats, form: Format) -> Floats:
    moments = (inputs.T @ inputs).astype(np.float64)
    moments /= moments.diagonal().mean() or 1
    # Few samples overstate how columns move together, and miss columns that are seldom used.
    damping = _FEW_SAMPLES / max(_FEW_SAMPLES, _effective_count(inputs))
    floor = damping * (np.median(moments.diagonal()) or 1)
    moments += np.diag(damping * moments.diagonal())
    moments = form.arrange(form.arrange(moments).T)
    return np.linalg.cholesky(moments + floor * np.eye(len(moments))).astype(np.float32)


def _effective_count(inputs: Floats) -> float:
    """Kish's effective sample size: a few large samples count for little more than themselves."""
    energies = np.einsum("ij,ij->i", inputs, inputs).astype(np.float64)
    return float(energies.sum() ** 2 / (energies @ energies or 1))


def _round_group(columns: Floats, factor: Floats, block_size: int) -> tuple[Floats, Floats]:
    """Levels [columns, rows] and scales [blocks, rows], for a matrix given column by column."""
    feedback = np.ascontiguousarray((factor / factor.diagonal()).T)
    importance = factor.diagonal() ** 2
    levels, errors = np.empty_like(columns), np.empty_like(columns)
    scales = np.empty_like(columns[::block_size])
    for block in reversed(range(len(scales))):
        start, end = block * block_size, (block + 1) * block_size
        targets = columns[start:end] + feedback[start:end, end:] @ errors[end:]
        scale = scales[block] = search_scales(targets, importance[start:end])
        inverse = reciprocal(scale)
        for at in reversed(range(start, end)):
            target = targets[at - start] + feedback[at, at + 1 : end] @ errors[at + 1 : end]
            levels[at] = round_to_levels(target * inverse, bits=4)
            errors[at] = columns[at] - levels[at] * scale
    return levels, scales
