"""Quantised blocks, and rounding each weight to its nearest level.

Each block of a row has one scale, and a weight is `(code - middle_code) * scale`. Scales are exact
in float16, so a kernel may store them so.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from despina.kernels import schema
from despina.kernels.panels import pack_codes
from despina.protocol.step import Floats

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
    #: Whether a row's blocks share one scale, which is the faster kernel at 8 bits.
    by_row: bool = False

    @classmethod
    def choose(cls, bits: Bits, columns: int, fine: bool = False) -> Self:
        """Rotation spreads outliers, so where the width allows it, fewer scales are needed.

        `fine` keeps a scale for each block all the same.
        """
        rotated = columns % schema.HADAMARD_SIZE == 0
        return cls(bits, 64 if rotated else 32, rotated, rotated and bits == 8 and not fine)

    def arrange(self, rows: NDArray[Any]) -> NDArray[Any]:
        """The values that get rounded: rotated, or padded to a whole number of blocks."""
        if self.rotated:
            return schema.rotate(rows)
        return np.pad(rows, ((0, 0), (0, -rows.shape[1] % self.block_size)))


class Quantized(NamedTuple):
    #: [rows, blocks, bytes], as `pack_codes` gives them.
    codes: NDArray[np.uint8]
    #: [rows, blocks]
    scales: Floats

    @classmethod
    def pack(cls, levels: Floats, scales: Floats, bits: int) -> Self:
        """`levels` are whole numbers around zero, in the order of the weights."""
        codes = (levels + 2 ** (bits - 1)).astype(np.uint8).reshape(*scales.shape, -1)
        return cls(pack_codes(codes, bits), scales)


def quantize(rows: Floats, form: Format) -> Quantized:
    """Rounds each weight to its nearest level."""
    blocks = form.arrange(rows).reshape(len(rows), -1, form.block_size)
    if form.bits == 4:
        columns = np.ascontiguousarray(blocks.reshape(-1, form.block_size).T)
        scales = search_scales(columns, np.ones(form.block_size, np.float32))
        scales = scales.reshape(blocks.shape[:2])
    else:
        peaks = np.abs(blocks).max(axis=(1, 2) if form.by_row else 2, keepdims=True)
        scales = _to_float16(np.broadcast_to(peaks[..., 0] / 127, blocks.shape[:2]))
    levels = round_to_levels(blocks * reciprocal(scales)[..., None], form.bits)
    return Quantized.pack(levels, scales, form.bits)


def search_scales(blocks: Floats, importance: Floats) -> Floats:
    """The 4-bit scale of each column: a few roundings are tried, and the closest fit is kept.

    `importance` weighs each row's squared error.
    """
    highest, lowest = blocks.max(axis=0), blocks.min(axis=0)
    # There is a level -8 but no +8, so the scale's sign puts the largest weight on that side.
    shares = blocks * -reciprocal(np.where(highest > -lowest, highest, lowest))
    best_scales, best_fits = np.zeros_like(highest), np.zeros_like(highest)
    for peak_level in _PEAK_LEVELS:
        levels = round_to_levels(shares * peak_level, bits=4)
        overlap = importance @ (levels * blocks)
        scales = overlap * reciprocal(importance @ (levels * levels))
        fits = scales * overlap  # The squared error is a constant less this.
        best_scales = np.where(fits > best_fits, scales, best_scales)
        best_fits = np.maximum(fits, best_fits)
    return _to_float16(best_scales)


def round_to_levels(values: Floats, bits: int) -> Floats:
    """Overwrites `values`."""
    np.rint(values, out=values)
    np.maximum(values, -(2 ** (bits - 1)), out=values)
    return np.minimum(values, 2 ** (bits - 1) - 1, out=values)


def reciprocal(values: Floats) -> Floats:
    """Zero where a value is too small to divide by, as in a block of zeros."""
    usable = np.abs(values) > np.finfo(np.float32).tiny
    return np.reciprocal(values, out=np.zeros_like(values), where=usable)


def _to_float16(scales: Floats) -> Floats:
    return scales.clip(-_FLOAT16_MAX, _FLOAT16_MAX).astype(np.float16).astype(np.float32)
