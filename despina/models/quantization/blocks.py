"""Weights that were rounded before they came to us, on their way from a reader to the graph.

Rounding them again would add a second error to the first, so they travel as codes and scales.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from despina.kernels import schema
from despina.kernels.panels import MAX_4_BIT_BLOCK, RUN, PackedRows, WeightFormat, pack_codes
from despina.protocol.step import Floats

Codes = NDArray[np.uint8]

#: A zero point must stay well inside float16's range.
_MAX_ZERO_POINT = 2**15


class Rotation(NamedTuple):
    """The stored weights are for inputs that get these signs, and are then rotated in runs."""

    size: int
    #: An int8 for each input.
    signs: bytes

    def factors(self) -> Floats:
        return np.frombuffer(self.signs, np.int8).astype(np.float32)

    def undo(self, rows: Floats) -> Floats:
        return schema.rotate(rows, self.size) * self.factors()


@dataclass(frozen=True)
class BlockFormat(WeightFormat):
    #: Which input each stored column is for, where they are not in order.
    column_order: tuple[int, ...] | None = None
    #: Of the inputs, once they are in that order.
    rotation: Rotation | None = None

    def levels(self) -> NDArray[np.int8]:
        """Of each code."""
        return np.array(self.table or np.arange(2**self.bits) - self.zero_code, np.int8)


@dataclass(frozen=True)
class Blocks:
    """`WeightFormat` says what its arrays mean. Rows are picked by index, as an array's are."""

    form: BlockFormat
    #: [..., columns], one to a byte.
    codes: Codes
    #: [..., spans]
    scales: Floats
    #: Likewise: the zero points, or the minimums' scales.
    offsets: Floats | None = None
    #: [..., blocks]
    steps: NDArray[np.int8] | None = None
    minimums: Codes | None = None

    @classmethod
    def with_addends(cls, form: BlockFormat, codes: Codes, scales: Floats, addends: Floats) -> Self:
        """Of weights that are `code * scale + addend`."""
        # Where the scale is as good as zero, every weight is the addend: one step of that size.
        is_flat = np.abs(addends) >= _MAX_ZERO_POINT * np.abs(scales)
        by_block = codes.reshape(*scales.shape, -1)
        if is_flat.any():
            by_block = np.where(is_flat[..., None], np.uint8(1), by_block)
        zero_codes = np.divide(-addends, scales, out=np.zeros_like(scales), where=~is_flat)
        scales = np.where(is_flat, addends, scales)
        return cls(form, by_block.reshape(codes.shape), scales, zero_codes - form.zero_code)

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self.codes, self.scales, self.offsets, self.steps, self.minimums

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> "Blocks":
        picked: list[Any] = [None if each is None else each[rows] for each in self.arrays]
        return Blocks(self.form, *picked)

    def values(self) -> Floats:
        scales = self._by_block(self.scales, self.steps)[..., None]
        levels = self.form.levels()[self.codes].reshape(*scales.shape[:-1], -1)
        if self.offsets is None:
            values = levels * scales
        elif self.minimums is None:
            values = (levels - self.offsets[..., None]) * scales
        else:
            values = levels * scales - self._by_block(self.offsets, self.minimums)[..., None]
        floats: Floats = values.reshape(self.shape)
        order, rotation = self.form.column_order, self.form.rotation
        floats = rotation.undo(floats) if rotation else floats
        return floats[..., np.argsort(order)] if order else floats

    def widened(self, form: BlockFormat) -> "Blocks":
        """The same weights, in the format that `common_format` gave for them and others."""
        if form == self.form:
            return self
        scales = self._by_block(self.scales, self.steps)
        if self.offsets is not None and self.minimums is not None:
            addends = -self._by_block(self.offsets, self.minimums)
            plain = BlockFormat(self.form.bits, self.form.block_size, has_zero_points=True)
            return Blocks.with_addends(plain, self.codes, scales, addends).widened(form)
        new_codes = (self.form.levels().astype(int) + form.zero_code).astype(np.uint8)
        copies = self.form.block_size // form.block_size
        offsets = np.zeros_like(scales) if self.offsets is None else self.offsets
        zero_points = offsets.repeat(copies, -1) if form.has_zero_points else None
        return Blocks(form, new_codes[self.codes], scales.repeat(copies, -1), zero_points)

    def packed(self) -> PackedRows:
        """Of a matrix. Where float16 is not exact, it moves a weight by a hundredth of a level."""
        form, steps, minimums = self.form, self.steps, self.minimums
        floats = [each for each in (self.scales, self.offsets) if each is not None]
        if steps is not None and minimums is not None and form.bits == 2:
            steps, minimums = steps | (minimums << np.uint8(4)).view(np.int8), None
        lanes = [
            np.ascontiguousarray(each).view(np.uint32).reshape(*self.scales.shape, -1)
            for each in (steps, minimums, pack_codes(self.codes, form.bits))
            if each is not None
        ]
        return PackedRows(np.stack(floats, -1).astype(f"f{form.scale_bytes}"), lanes)

    def _by_block(self, floats: Floats, multiples: NDArray[Any] | None) -> Floats:
        floats = floats * np.float32(self.form.unit)
        if multiples is None:
            return floats
        products: Floats = floats.repeat(self.form.span // self.form.block_size, -1) * multiples
        return products


#: Some of a tensor's rows, as its file has them.
Rows = Floats | Blocks


def common_format(forms: Iterable[BlockFormat | None]) -> BlockFormat | None:
    """One that holds each of these. None stands for floats.

    Formats that differ meet in a plain one, with no table and no steps.
    """
    distinct = set(forms)
    found = [form for form in distinct if form]
    if len(distinct) == 1:
        return distinct.pop()
    if None in distinct or len({(form.column_order, form.rotation) for form in found}) != 1:
        return None
    largest = max(
        max(map(abs, form.table)) if form.table else 2 ** (form.bits - 1) - 1 for form in found
    )
    block_size = math.gcd(MAX_4_BIT_BLOCK, *(form.block_size for form in found))
    # Only codes of six bits may have blocks of half a run.
    widths = (4, 5, 6, 8) if block_size % RUN == 0 else (6,)
    bits = next((each for each in widths if largest < 2 ** (each - 1)), None)
    if bits is None:
        return None
    return BlockFormat(
        bits,
        block_size,
        has_zero_points=any(form.has_zero_points or form.has_minimums for form in found),
        scale_bytes=4 if bits == 8 else 2,
        column_order=found[0].column_order,
        rotation=found[0].rotation,
    )


def as_floats(rows: Rows) -> Floats:
    return rows.values() if isinstance(rows, Blocks) else rows


def in_format(rows: Rows, form: BlockFormat | None) -> Rows:
    """`form` is one that `common_format` gave for these rows and others."""
    return rows.widened(form) if form and isinstance(rows, Blocks) else as_floats(rows)


def join(parts: Sequence[Rows], form: BlockFormat | None, axis: int = 0) -> Rows:
    """Their rows end to end, in their common format."""
    if len(parts) == 1:
        return in_format(parts[0], form)
    if form is None:
        return np.concatenate([as_floats(part) for part in parts], axis)
    blocks = [part.widened(form) for part in parts if isinstance(part, Blocks)]
    arrays = zip(*(each.arrays for each in blocks), strict=True)
    joined: list[Any] = [None if each[0] is None else np.concatenate(each, axis) for each in arrays]
    return Blocks(form, *joined)


def in_chunks(matrix: Rows, rows: int) -> list[Rows]:
    return [matrix[start : start + rows] for start in range(0, len(matrix), rows)]
