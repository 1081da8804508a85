"""Matrices from codes and scales in a safetensors file, whichever quantiser laid them out."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import float4_e2m1fn
from numpy.typing import NDArray

from despina.kernels.panels import MAX_4_BIT_BLOCK
from despina.models.quantization.blocks import (
    BlockFormat,
    Blocks,
    Codes,
    Rows,
    in_chunks,
    in_format,
)
from despina.models.readers.safetensors import FLOAT_TYPES, StoredTensor
from despina.models.readers.tensors import Computed, Tensor, transposed
from despina.protocol.step import Floats

#: Doubled, 4-bit floats are whole numbers.
_FP4_LEVELS = tuple(int(2 * each) for each in np.arange(16, dtype=np.uint8).view(float4_e2m1fn))
MXFP4, NVFP4 = (BlockFormat(4, size, table=_FP4_LEVELS) for size in (32, 16))

FP8, INT32 = ("F8_E4M3", "F8_E5M2"), ("I32",)
INTEGER_BITS = (2, 3, 4, 8)
_MIN_BLOCK, _MAX_8_BIT_BLOCK = 32, 128


def mxfp4_blocks(levels: Codes, exponents: Codes) -> Blocks:
    """`levels` are 4-bit floats, one to a byte, and each 32 of them have a biased exponent."""
    return Blocks(MXFP4, levels, np.exp2(exponents - np.float32(128)))


def mxfp4_experts(pairs: StoredTensor, exponents: StoredTensor) -> Tensor:
    num_experts, outputs, num_blocks = exponents.shape
    require(pairs.shape == (*exponents.shape, MXFP4.block_size // 2))

    def chunks(rows: int) -> Iterator[Rows]:
        for some in _slices(num_experts, rows):
            levels = bit_fields(pairs.read(("U8",), some), 4)
            levels = levels.reshape(*levels.shape[:2], -1)
            yield mxfp4_blocks(levels, exponents.read(("U8",), some))

    shape = (num_experts, outputs, num_blocks * MXFP4.block_size)
    # An unquantised checkpoint has [experts, inputs, outputs].
    return transposed(Computed(pairs.path, shape, MXFP4, chunks))


def nvfp4_matrix(pairs: StoredTensor, scales: StoredTensor, factor: float) -> Tensor:
    """4-bit floats. Each 16 of them have a scale in FP8, which `factor` multiplies."""
    outputs, num_blocks = scales.shape
    require(pairs.shape == (outputs, num_blocks * NVFP4.block_size // 2))

    def chunks(rows: int) -> Iterator[Rows]:
        for some in _slices(outputs, rows):
            steps = scales.read(FP8, some).astype(np.float32) * np.float32(factor / 2)
            yield Blocks(NVFP4, bit_fields(pairs.read(("U8",), some), 4), steps)

    return Computed(pairs.path, (outputs, num_blocks * NVFP4.block_size), NVFP4, chunks)


def integer_matrix(
    path: Path,
    shape: tuple[int, int],
    bits: int,
    num_groups: int,
    *,
    codes: Callable[[], Codes],
    scales: Callable[[], NDArray[Any]],
    zero_points: Callable[[], Codes | None],
    group_size: int | None,
    groups: StoredTensor | None = None,
) -> Tensor:
    """Codes of [outputs, inputs], in which each group of a row has a scale and a zero point.

    `group_size` is the config's, which tells a short last group from groups of equal size.
    `groups` has each column's group. Act-order scatters those, and we gather them into blocks.
    """
    (outputs, inputs), zeros = shape, zero_points()
    require(bits in INTEGER_BITS and 0 < num_groups <= inputs)
    if not group_size or -(-inputs // group_size) != num_groups:
        group_size = inputs // num_groups
    of_column = groups.read(INT32) if groups else np.arange(inputs) // group_size
    require(of_column.shape == (inputs,) and 0 <= of_column.min() <= of_column.max() < num_groups)
    order = np.argsort(of_column, kind="stable")
    has_zero_points = zeros is not None and bool((zeros != 2 ** (bits - 1)).any())
    largest = _MAX_8_BIT_BLOCK if bits == 8 else MAX_4_BIT_BLOCK
    block_size = math.gcd(largest, *np.bincount(of_column).tolist())
    if bits == 8 and num_groups == 1 and block_size >= _MIN_BLOCK and not has_zero_points:
        block_size = inputs
    of_block = of_column[order][::block_size]
    own = BlockFormat(
        bits,
        block_size,
        has_zero_points,
        # Float16 would move an 8-bit weight by more than a hundredth of a level.
        scale_bytes=4 if bits == 8 else 2,
        column_order=tuple(order.tolist()) if (np.diff(of_column) < 0).any() else None,
    )
    # Groups that are too small for the kernel are given as floats.
    form = replace(own, bits=max(bits, 4)) if block_size >= _MIN_BLOCK else None

    def by_block(by_group: NDArray[Any]) -> Floats:
        table = by_group.astype(np.float32).reshape(-1, num_groups)[:, of_block]
        return np.broadcast_to(table, (outputs, len(of_block)))

    def chunks(rows: int) -> Iterator[Rows]:
        zeros = zero_points() if has_zero_points else None
        offsets = None if zeros is None else by_block(zeros) - own.zero_code
        ordered = codes()[:, own.column_order] if own.column_order else codes()
        whole = Blocks(own, ordered, by_block(scales()), offsets)
        return (in_format(some, form) for some in in_chunks(whole, rows))

    return Computed(path, shape, form, chunks)


def fp8_matrix(values: StoredTensor, scales: StoredTensor, tile: tuple[int, int] | None) -> Tensor:
    """FP8, with a scale for each tile, each row or the whole matrix. It may be experts' stack."""
    *experts, outputs, inputs = values.shape
    grid = (*scales.shape[len(experts) :], 1, 1)[:2]
    require(len(experts) < 2 and math.prod(scales.shape) == math.prod([*experts, *grid]))
    if tile is None or grid != (-(-outputs // tile[0]), -(-inputs // tile[1])):
        require(outputs % grid[0] == inputs % grid[1] == 0)
        tile = (outputs // grid[0], inputs // grid[1])

    def chunks(rows: int) -> Iterator[Floats]:
        of_row, of_column = np.arange(outputs) // tile[0], np.arange(inputs) // tile[1]
        table = scales.read(FLOAT_TYPES).astype(np.float32).reshape(*experts, *grid)
        for some in _slices(values.shape[0], rows):
            by_row = table[some][:, of_row] if experts else table[of_row[some]]
            yield values.read(FP8, some).astype(np.float32) * by_row[..., of_column]

    return Computed(values.path, values.shape, None, chunks)


def bit_fields(words: NDArray[Any], bits: int) -> Codes:
    """The fields along the last axis, from the lowest bit up."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        fields = np.stack([data >> shift for shift in range(0, 8, bits)], -1) & (2**bits - 1)
    else:
        spread = np.unpackbits(data, bitorder="little").reshape(-1, bits)
        fields = np.packbits(spread, axis=1, bitorder="little")
    return np.asarray(fields, np.uint8).reshape(*data.shape[:-1], -1)


def _slices(length: int, step: int) -> Iterator[slice]:
    return (slice(start, start + step) for start in range(0, length, step))


def require(is_consistent: object) -> None:
    if not is_consistent:
        raise ValueError("the shapes do not fit one another")
