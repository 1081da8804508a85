"""Weights that were rounded before they came to us, on their way from a reader to the graph.

Rounding them again would add a second error to the first, so they travel as codes and scales.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from despina.kernels import schema
from despina.protocol.step import Floats

Codes = NDArray[np.uint8]


@dataclass(frozen=True)
class BlockFormat:
    bits: int
    block_size: int
    #: Without them, the middle code stands for zero.
    has_zero_points: bool = False
    #: Which input each stored column is for, where they are not in order.
    column_order: tuple[int, ...] | None = None

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1


@dataclass(frozen=True)
class Blocks:
    """A weight is `(code - zero_point) * scale`. Rows are picked by index, as an array's are."""

    form: BlockFormat
    #: [..., columns], one to a byte.
    codes: Codes
    #: [..., blocks]
    scales: Floats
    zero_points: Floats

    @classmethod
    def symmetric(cls, form: BlockFormat, codes: Codes, scales: Floats) -> Self:
        return cls(form, codes, scales, np.full_like(scales, form.middle))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> "Blocks":
        return Blocks(self.form, self.codes[rows], self.scales[rows], self.zero_points[rows])

    def by_block(self) -> Codes:
        return self.codes.reshape(*self.scales.shape, -1)

    def values(self) -> Floats:
        steps = self.by_block() - self.zero_points[..., None]
        values: Floats = (steps * self.scales[..., None]).reshape(self.shape)
        order = self.form.column_order
        return values[..., np.argsort(order)] if order else values

    def widened(self, form: BlockFormat) -> "Blocks":
        """The same weights, with as many bits or more, in blocks as large or smaller."""
        if form == self.form:
            return self
        shift, copies = form.middle - self.form.middle, self.form.block_size // form.block_size
        scales, zero_points = (each.repeat(copies, -1) for each in (self.scales, self.zero_points))
        return Blocks(form, self.codes + np.uint8(shift), scales, zero_points + shift)


#: Some of a tensor's rows, as its file has them.
Rows = Floats | Blocks


def common_format(forms: Iterable[BlockFormat | None]) -> BlockFormat | None:
    """The narrowest that holds each of these exactly. None stands for floats."""
    common, *others = forms
    for form in others:
        if not (common and form and common.column_order == form.column_order):
            return None
        common = replace(
            common,
            bits=max(common.bits, form.bits),
            block_size=min(common.block_size, form.block_size),
            has_zero_points=common.has_zero_points or form.has_zero_points,
        )
    return common if common and common.block_size % schema.run_length(common.bits) == 0 else None


def as_floats(rows: Rows) -> Floats:
    return rows.values() if isinstance(rows, Blocks) else rows


def in_format(rows: Rows, form: BlockFormat | None) -> Rows:
    """`form` is one that `common_format` gave for these rows and others."""
    return rows.widened(form) if form and isinstance(rows, Blocks) else as_floats(rows)


def join(parts: Sequence[Rows], form: BlockFormat | None, axis: int = 0) -> Rows:
    """Their rows end to end, in their common format."""
    if form is None:
        return np.concatenate([as_floats(part) for part in parts], axis)
    blocks = [part.widened(form) for part in parts if isinstance(part, Blocks)]
    arrays = zip(*((each.codes, each.scales, each.zero_points) for each in blocks), strict=True)
    codes, scales, zero_points = (np.concatenate(each, axis) for each in arrays)
    return Blocks(form, codes, scales, zero_points)


def in_chunks(matrix: Rows, rows: int) -> list[Rows]:
    return [matrix[start : start + rows] for start in range(0, len(matrix), rows)]
