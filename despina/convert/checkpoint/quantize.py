"""Symmetric quantisation, in the layout of ONNX Runtime's `MatMulNBits`.

Each block of a row has one scale, and a weight is `(code - 2 ** (bits - 1)) * scale`. Scales are
exact in float16, so a kernel may store them so.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from despina.contract.step import Floats
from despina.kernels import schema

Bits = Literal[4, 8]

#: The levels that a 4-bit block's largest weight is tried at. Past 8, it is clipped.
_PEAK_LEVELS = (8.0, 7.0, 7.5, 8.5, 9.0)
_FLOAT16_MAX = 65504


@dataclass(frozen=True)
class Format:
    bits: Bits
    block_size: int
    #: Whether the rows are stored as `schema.rotate` gives them.
    rotated: bool

    @classmethod
    def choose(cls, bits: Bits, columns: int) -> "Format":
        rotated = columns % schema.HADAMARD_SIZE == 0
        return cls(bits, 64 if rotated and bits == 8 else 32, rotated)


class Quantized(NamedTuple):
    #: [rows, blocks, bytes]. Of two 4-bit codes, the first is in a byte's low half.
    codes: NDArray[np.uint8]
    #: [rows, blocks]
    scales: Floats


def quantize(rows: Floats, form: Format, importance: Floats | None = None) -> Quantized:
    blocks = _as_columns(schema.rotate(rows) if form.rotated else rows, form.block_size)
    if form.bits == 4:
        importance = (
            np.ones(rows.shape[1], np.float32) if importance is None or form.rotated else importance
        )
        weights = np.tile(_as_columns(importance[None], len(blocks)), len(rows))
        scales = _search_scales(blocks, weights)
    else:
        scales = np.abs(blocks).max(axis=0) / 127
        if form.rotated:
            # With its outliers spread out a row needs only one scale, which is the faster kernel.
            by_row = scales.reshape(len(rows), -1)
            by_row[:] = by_row.max(axis=1, keepdims=True)
    scales = scales.clip(-_FLOAT16_MAX, _FLOAT16_MAX).astype(np.float16).astype(np.float32)
    codes = (_levels(blocks, scales, form.bits) + 2 ** (form.bits - 1)).astype(np.uint8)
    if form.bits == 4:
        codes = codes[0::2] | (codes[1::2] << 4)
    return Quantized(codes.T.reshape(len(rows), -1, len(codes)), scales.reshape(len(rows), -1))


def _as_columns(rows: Floats, block_size: int) -> Floats:
    """One block in each column, padded with zeros: NumPy sums down columns many times faster."""
    if padding := -rows.shape[1] % block_size:
        rows = np.pad(rows, ((0, 0), (0, padding)))
    return np.ascontiguousarray(rows.reshape(-1, block_size).T)


def _levels(blocks: Floats, scales: Floats, bits: Bits) -> Floats:
    levels: Floats = blocks * _ratio(np.ones_like(scales), scales)
    np.rint(levels, out=levels)
    return np.clip(levels, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, out=levels)


def _search_scales(blocks: Floats, weights: Floats) -> Floats:
    """Tries a few roundings, fits each one's scale by least squares, and keeps the closest."""
    highest, lowest = blocks.max(axis=0), blocks.min(axis=0)
    # There is a level -8 but no +8, so the scale's sign puts the largest weight on that side.
    peaks = np.where(highest > -lowest, highest, lowest)
    best_scales, best_fits = np.zeros_like(peaks), np.zeros_like(peaks)
    for peak_level in _PEAK_LEVELS:
        levels = _levels(blocks, peaks / -peak_level, 4)
        weighted = levels * weights
        overlap = np.einsum("ij,ij->j", weighted, blocks)
        scales = _ratio(overlap, np.einsum("ij,ij->j", weighted, levels))
        fits = scales * overlap  # The squared error is a constant less this.
        best_scales = np.where(fits > best_fits, scales, best_scales)
        best_fits = np.maximum(fits, best_fits)
    return best_scales


def _ratio(top: Floats, bottom: Floats) -> Floats:
    """Zero where the divisor is too small to divide by, as in a block of zeros."""
    usable = np.abs(bottom) > np.finfo(np.float32).tiny
    ratio: Floats = np.divide(top, bottom, out=np.zeros_like(top), where=usable)
    return ratio
