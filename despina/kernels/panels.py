"""The formats of quantised weights, and the panels that hold them: a stored format.

src/matmul.h draws a panel, and `has_kernel` in src/matmul_op.c says which formats can be run.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

#: A matrix's rows are a panel's columns.
PANEL = 32
RUN, SUPERBLOCK = 32, 256
#: Sums over larger blocks of 4-bit codes would not fit an int16.
MAX_4_BIT_BLOCK = 64

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class WeightFormat:
    """A code stands for a whole number, its level. Each block of a row has a scale, and so:

        weight = (level - zero_point) * scale * unit

    With steps, scales have two levels. A superblock has the floats, and a block only bytes:

        weight = (level * step * scale - minimum * minimum_scale) * unit
    """

    bits: int
    block_size: int
    has_zero_points: bool = False
    #: Each code's level. Otherwise that is the code less `zero_code`.
    table: tuple[int, ...] = ()
    #: Under 4 bits and with no table, a level times its step must fit an int8.
    has_steps: bool = False
    #: With 2-bit codes, a step and a minimum have four bits each.
    has_minimums: bool = False
    #: A power of two, which keeps the scales exact in float16.
    unit: float = 1.0
    scale_bytes: int = 2

    @property
    def zero_code(self) -> int:
        return 0 if self.has_minimums else 1 << self.bits - 1

    @property
    def span(self) -> int:
        """How many weights share a float scale."""
        return SUPERBLOCK if self.has_steps else self.block_size

    @property
    def span_bytes(self) -> int:
        floats = self.scale_bytes * (1 + self.has_zero_points + self.has_minimums)
        of_block = self.has_steps + (self.has_minimums and self.bits != 2)
        return floats + of_block * self.span // self.block_size + self.span * self.bits // 8

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.span_bytes / self.span

    def panels_shape(self, rows: int, depth: int) -> tuple[int, int, int]:
        return -(-rows // PANEL), -(-depth // self.span), PANEL * self.span_bytes

    def to_json(self) -> str:
        return json.dumps({each.name: getattr(self, each.name) for each in fields(WeightFormat)})

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        keys = json.loads(text)
        return cls(**keys | {"table": tuple(keys["table"])})

    def kernel_attributes(self) -> dict[str, Any]:
        described = {each.name: getattr(self, each.name) for each in fields(WeightFormat)}
        table = np.zeros(16, np.int8)
        table[: len(self.table)] = described.pop("table")
        words = {f"table[{at}]": word for at, word in enumerate(table.view(np.int64).tolist())}
        return described | words


class PackedRows(NamedTuple):
    """Rows that lack only being turned into panels. Each array is [rows, spans, ...]."""

    #: The scales, and any zero points or minimums' scales.
    floats: NDArray[Any]
    #: Steps, minimums and codes, as far as the format has them, in words of four bytes.
    lanes: Sequence[NDArray[np.uint32]]

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        lanes = zip(*(part.lanes for part in parts), strict=True)
        return cls(np.concatenate([part.floats for part in parts]), [*map(np.concatenate, lanes)])

    def fill(self, panels: Bytes, is_gated: bool) -> Bytes:
        """`panels` are zeros. If gated, each takes half its columns from each half of the rows."""
        start = 0
        for array in (self.floats, *self.lanes):
            end = start + PANEL * array[0, 0].nbytes
            target = panels[..., start:end].view(array.dtype).reshape(*panels.shape[:2], -1, PANEL)
            _fill_columns(target, array, 2 if is_gated else 1)
            start = end
        return panels


def _fill_columns(panels: NDArray[Any], rows: NDArray[Any], parts: int) -> None:
    """Copies rows[row, ...] to panels[panel, ..., column within the panel]."""
    width = PANEL // parts
    targets = np.split(np.moveaxis(panels, -1, 1), parts, axis=1)
    for target, source in zip(targets, np.split(rows, parts), strict=True):
        whole, rest = divmod(len(source), width)
        target[:whole] = source[: whole * width].reshape(whole, *target.shape[1:])
        target[whole:, :rest] = source[whole * width :]


def pack_codes(codes: Bytes, bits: int) -> Bytes:
    """Packs the last axis. At 4 and 8 bits this is the layout of `MatMulNBits`.

    Codes are cut into a plane of their low 1, 2 or 4 bits, and one of any others. A run is 32
    codes, or 16 at 6 bits: the words of its low plane, and then one of its high plane. Byte i of a
    word has codes 2i and 2i + 1, then 2i + 8 and 2i + 9, and so on, from its lowest bit up.
    """
    if bits == 8:
        return codes
    low_bits = 4 if bits >= 4 else min(bits, 2)
    flat = np.ascontiguousarray(codes).reshape(-1)
    if bits == low_bits:
        words = _pack_plane(flat, bits)
    else:
        high = _pack_plane(flat >> np.uint8(low_bits), bits - low_bits)
        low = _pack_plane(flat & np.uint8(2**low_bits - 1), low_bits).reshape(len(high), -1)
        words = np.stack([*low.T, high], axis=1)
    return words.view(np.uint8).reshape(*codes.shape[:-1], -1)


def _pack_plane(fields: Bytes, bits: int) -> NDArray[np.uint32]:
    """Neighbours are merged within wider integers, which NumPy does far faster than by strides."""
    pairs = fields.view(np.uint16)
    words = (pairs | pairs >> np.uint16(8 - bits)).astype(np.uint8).view(np.uint32)
    while (bits := 2 * bits) < 8:
        both = words.view(np.uint64)
        words = (both | both >> np.uint64(32 - bits)).astype(np.uint32)
    return words
