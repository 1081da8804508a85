"""GGML's types of block, taken apart into codes and scales."""

from collections.abc import Callable
from enum import IntEnum
from functools import cache, partial
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants
from numpy.typing import NDArray

from despina.models.quantization.blocks import BlockFormat, Blocks, Codes, Rows
from despina.models.readers.codes import MXFP4, NVFP4, mxfp4_blocks
from despina.protocol.step import Floats


class NewerType(IntEnum):
    """Those that the `gguf` package lacks. The last two are of PrismML's llama.cpp."""

    Q2_0 = 42
    PQ2_0 = 142
    PTQ1_0 = 143


BlockType = Type | NewerType
#: The weights in a block, and its bytes.
_SIZES: dict[BlockType, tuple[int, int]] = {
    **{kind: gguf.GGML_QUANT_SIZES[kind] for kind in Type},
    NewerType.Q2_0: (64, 18),
    NewerType.PQ2_0: (128, 34),
    NewerType.PTQ1_0: (128, 28),
}
#: Takes a format and a row of bytes for each of the file's blocks. Gives a row for each as well.
_Unpacker = Callable[[BlockFormat, Codes], Blocks]


def find_type(type_id: int) -> BlockType | None:
    return next((kind for kind in _SIZES if kind == type_id), None)


def block_format(kind: BlockType) -> BlockFormat | None:
    return _KEPT[kind][0] if kind in _KEPT else None


def can_unpack(kind: BlockType) -> bool:
    return kind in _KEPT or kind in (Type.F32, Type.F16, Type.BF16)


def byte_shape(shape: tuple[int, ...], kind: BlockType) -> tuple[int, ...]:
    length, num_bytes = _SIZES[kind]
    if shape[-1] % length:
        raise ValueError(f"a row of {shape[-1]} is not whole blocks of {kind.name}")
    return (*shape[:-1], shape[-1] // length * num_bytes)


@np.errstate(all="ignore")  # What a damaged file gives is refused later, with the tensor's name.
def unpack(data: Codes, kind: BlockType) -> Rows:
    """The last axis has the bytes of a row."""
    if kind not in _KEPT:
        return gguf.dequantize(data, Type(kind))
    form, unpacker = _KEPT[kind]
    found = unpacker(form, data.reshape(-1, _SIZES[kind][1])).arrays
    shape = (*data.shape[:-1], -1)
    arrays: list[Any] = [None if each is None else each.reshape(shape) for each in found]
    return Blocks(form, *arrays)


# Scales in one level


def _q8_0(form: BlockFormat, data: Codes) -> Blocks:
    return Blocks(form, data[:, 2:] ^ np.uint8(128), _half(data, 0))


def _nibbles(form: BlockFormat, data: Codes) -> Blocks:
    """A scale, perhaps a minimum, perhaps the codes' fifth bits, and their low four."""
    codes = _fields(data[:, -16:], 4, 16)
    if form.bits == 5:
        codes |= _fields(data[:, -20:-16], 1, 1, place=4)
    if form.has_zero_points:
        return Blocks.with_addends(form, codes, _half(data, 0), _half(data, 2))
    return Blocks(form, codes, _half(data, 0))


def _mxfp4(_: BlockFormat, data: Codes) -> Blocks:
    return mxfp4_blocks(_fields(data[:, 1:], 4, 16), data[:, :1])


def _nvfp4(form: BlockFormat, data: Codes) -> Blocks:
    scales = quants.NVFP4.ue4m3_to_fp32(np.arange(256, dtype=np.uint8)).astype(np.float32)
    return Blocks(form, _fields(data[:, 4:], 4, 8), scales[data[:, :4]])


def _in_order(form: BlockFormat, data: Codes) -> Blocks:
    return Blocks(form, _fields(data[:, 2:], form.bits, 1), _half(data, 0))


def _tq2_0(form: BlockFormat, data: Codes) -> Blocks:
    return Blocks(form, _fields(data[:, :64], 2, 32), _half(data, 64))


def _base_3(form: BlockFormat, data: Codes) -> Blocks:
    """Three runs of bytes. Each is a fraction with five digits, or in the last run four."""
    sixteenth = form.block_size // 16
    runs = np.hsplit(data[:, :-2], [2 * sixteenth, 3 * sixteenth])
    shifted = [
        run * np.uint8(3**digit)
        for run, num_digits in zip(runs, (5, 5, 4), strict=True)
        for digit in range(num_digits)
    ]
    codes = (np.hstack(shifted).astype(np.uint16) * 3 >> 8).astype(np.uint8)
    return Blocks(form, codes, _half(data, data.shape[1] - 2))


# Scales in two levels


def _q2_k(form: BlockFormat, data: Codes) -> Blocks:
    codes, both = _fields(data[:, 16:80], 2, 32), data[:, :16]
    steps, minimums = _signed(both & 15), both >> np.uint8(4)
    return Blocks(form, codes, _half(data, 80), _half(data, 82), steps, minimums)


def _q3_k(form: BlockFormat, data: Codes) -> Blocks:
    codes = _fields(data[:, 32:96], 2, 32) | _fields(data[:, :32], 1, 32, place=2)
    steps = _fields(data[:, 96:104], 4, 8) | _fields(data[:, 104:108], 2, 4, place=4)
    # With both signs turned, a level times its step is -128 to 124, and not -124 to 128.
    return Blocks(form, codes, -_half(data, 108), steps=32 - _signed(steps))


def _q4_k_or_q5_k(form: BlockFormat, data: Codes) -> Blocks:
    codes = _fields(data[:, -128:], 4, 32)
    if form.bits == 5:
        codes |= _fields(data[:, 16:48], 1, 32, place=4)
    # As `quants.Q4_K.get_scale_min`, which works on bytes and took a tenth of a conversion.
    *firsts, nibbles = data[:, 4:16].view(np.uint32).T
    steps, minimums = (
        # Four of six bits, whose bytes also hold the top two bits of the next four.
        np.stack([word & 0x3F3F3F3F, word >> 2 & 0x30303030 | low & 0x0F0F0F0F], 1).view(np.uint8)
        for word, low in zip(firsts, (nibbles, nibbles >> 4), strict=True)
    )
    return Blocks(form, codes, _half(data, 0), _half(data, 2), _signed(steps), minimums)


def _q6_k(form: BlockFormat, data: Codes) -> Blocks:
    codes = _fields(data[:, :128], 4, 64) | _fields(data[:, 128:192], 2, 32, place=4)
    return Blocks(form, codes, _half(data, 208), steps=_signed(data[:, 192:208]))


def _iq4_xs(form: BlockFormat, data: Codes) -> Blocks:
    steps = _fields(data[:, 4:8], 4, 1) | _fields(data[:, 2:4], 2, 1, place=4)
    return Blocks(form, _fields(data[:, 8:], 4, 16), _half(data, 0), steps=_signed(steps) - 32)


# Grids. A point has 4 or 8 magnitudes, and a code is a magnitude's number with a sign above it.


def _iq2_xxs(form: BlockFormat, data: Codes) -> Blocks:
    points, words = np.split(data[:, 2:].reshape(-1, 8), 2, axis=1)
    signs, steps = _signs_and_steps(words)
    return _on_grid(form, _grid(quants.IQ2_XXS)[points], signs, _half(data, 0), steps)


def _iq2_xs(form: BlockFormat, data: Codes) -> Blocks:
    words, steps = data[:, 2:66].view(np.uint16), _fields(data[:, 66:], 4, 1)
    points = _grid(quants.IQ2_XS)[words & 511]
    return _on_grid(form, points, _WITH_PARITY[words >> 9], _half(data, 0), steps)


def _iq2_s(form: BlockFormat, data: Codes) -> Blocks:
    points = _grid(quants.IQ2_S)[_with_high_byte(data[:, 2:34], _fields(data[:, 66:74], 2, 1))]
    return _on_grid(form, points, data[:, 34:66], _half(data, 0), _fields(data[:, 74:], 4, 1))


def _iq3_xxs(form: BlockFormat, data: Codes) -> Blocks:
    signs, steps = _signs_and_steps(data[:, 66:])
    return _on_grid(form, _grid(quants.IQ3_XXS)[data[:, 2:66]], signs, _half(data, 0), steps)


def _iq3_s(form: BlockFormat, data: Codes) -> Blocks:
    points = _grid(quants.IQ3_S)[_with_high_byte(data[:, 2:66], _fields(data[:, 66:74], 1, 1))]
    return _on_grid(form, points, data[:, 74:106], _half(data, 0), _fields(data[:, 106:], 4, 1))


def _iq1_s(form: BlockFormat, data: Codes) -> Blocks:
    """Here and in IQ1_M, the sign is that of an eighth which is added to a whole point."""
    words = data[:, 34:].view(np.uint16)
    points = _grid(quants.IQ1_S)[_with_high_byte(data[:, 2:34], _octal_digits(words))]
    signs = ((words >> 15) * 255).repeat(4, axis=1)
    return _on_grid(form, points, signs, _half(data, 0), words >> 12 & 7)


def _iq1_m(form: BlockFormat, data: Codes) -> Blocks:
    nibbles, words = _fields(data[:, 32:48], 4, 1), data[:, 48:].view(np.uint16)
    points = _grid(quants.IQ1_M)[_with_high_byte(data[:, :32], nibbles & 7)]
    halves = ((words >> 12) @ np.array([1, 16, 256, 4096], np.uint16)).view(np.float16)
    scales = halves.astype(np.float32)[:, None]
    return _on_grid(form, points, (nibbles >> 3) * 255, scales, _octal_digits(words))


def _on_grid(
    form: BlockFormat, points: NDArray[Any], signs: NDArray[Any], scales: Floats, half: NDArray[Any]
) -> Blocks:
    """`signs` has a bit for each weight. Steps are odd, so a file has `half` of each."""
    negatives = np.unpackbits(signs.astype(np.uint8), bitorder="little") << np.uint8(form.bits - 1)
    codes = np.ascontiguousarray(points).reshape(-1).view(np.uint8) | negatives
    return Blocks(form, codes, scales, steps=2 * half.astype(np.int8) + 1)


@cache
def _grid(kind: Any) -> NDArray[Any]:
    """Each point as one integer, whose bytes are the numbers of its magnitudes."""
    kind.init_grid()
    numbers = np.searchsorted(kind.grid_map, kind.grid[0, 0]).astype(np.uint8)
    return np.ravel(numbers.view(f"u{numbers.shape[1]}"))


def _signs_and_steps(data: Codes) -> tuple[Codes, NDArray[Any]]:
    """A word has four times seven signs, and a step."""
    words = np.ascontiguousarray(data).view(np.uint32).reshape(-1, 1)
    return _WITH_PARITY[words >> np.arange(0, 28, 7, dtype=np.uint32) & 127], words >> 28


def _octal_digits(words: NDArray[Any]) -> NDArray[Any]:
    digits = words[..., None] >> np.arange(0, 12, 3, dtype=np.uint16) & 7
    return np.reshape(digits, (len(words), -1))


def _with_high_byte(low: Codes, high: NDArray[Any]) -> NDArray[Any]:
    return low | high.astype(np.uint16) << 8


def _signed(data: NDArray[Any]) -> NDArray[np.int8]:
    return data.view(np.int8)


def _half(data: Codes, at: int) -> Floats:
    return data[:, at : at + 2].view(np.float16).astype(np.float32)


def _fields(data: Codes, bits: int, run: int, place: int = 0) -> Codes:
    """Each run of bytes gives its lowest fields first, then the next ones up, and so on.

    They are moved up by `place` bits. NumPy is quick only on long rows, so a run moves as one item.
    """
    flat, item = np.ascontiguousarray(data).reshape(-1), np.dtype(f"V{run}")
    runs = np.empty((len(flat) // run, 8 // bits), item)
    for index in range(8 // bits):
        runs[:, index] = (flat >> np.uint8(index * bits) & np.uint8(2**bits - 1)).view(item)
    fields: Codes = runs.view(np.uint8).reshape(len(data), -1)
    return fields << np.uint8(place) if place else fields


def _grid_format(kind: Any, block_size: int, unit: float) -> BlockFormat:
    bits = (2 * len(kind.grid_map) - 1).bit_length()
    magnitudes = (*kind.grid_map, 0)[: 2 ** (bits - 1)]
    table = (*magnitudes, *(-each for each in magnitudes))
    return _with_steps(bits, block_size, table=table, unit=unit)


_WITH_PARITY = np.frombuffer(quants.IQ2_XXS.ksigns, np.uint8)
_with_zero_points = partial(BlockFormat, has_zero_points=True)
_with_steps = partial(BlockFormat, has_steps=True)
_with_minimums = partial(_with_steps, has_minimums=True)
_ternary = partial(BlockFormat, 2, table=(-1, 0, 1, 2))
_iq1 = partial(_with_steps, 3, table=(-7, 1, 9, 0, -9, -1, 7, 0), unit=1 / 8)
_KEPT: dict[BlockType, tuple[BlockFormat, _Unpacker]] = {
    Type.Q4_0: (BlockFormat(4, 32), _nibbles),
    Type.Q4_1: (_with_zero_points(4, 32), _nibbles),
    Type.Q5_0: (BlockFormat(5, 32), _nibbles),
    Type.Q5_1: (_with_zero_points(5, 32), _nibbles),
    Type.Q8_0: (BlockFormat(8, 32), _q8_0),
    Type.IQ4_NL: (BlockFormat(4, 32, table=quants.IQ4_NL.kvalues), _nibbles),
    Type.MXFP4: (MXFP4, _mxfp4),
    Type.NVFP4: (NVFP4, _nvfp4),
    Type.Q1_0: (BlockFormat(1, 128, table=(-1, 1)), _in_order),
    NewerType.Q2_0: (_ternary(64), _in_order),
    NewerType.PQ2_0: (_ternary(128), _in_order),
    NewerType.PTQ1_0: (_ternary(128), _base_3),
    Type.TQ1_0: (_ternary(256), _base_3),
    Type.TQ2_0: (_ternary(256), _tq2_0),
    Type.Q2_K: (_with_minimums(2, 16), _q2_k),
    Type.Q3_K: (_with_steps(3, 16), _q3_k),
    Type.Q4_K: (_with_minimums(4, 32), _q4_k_or_q5_k),
    Type.Q5_K: (_with_minimums(5, 32), _q4_k_or_q5_k),
    Type.Q6_K: (_with_steps(6, 16), _q6_k),
    Type.IQ4_XS: (_with_steps(4, 32, table=quants.IQ4_NL.kvalues), _iq4_xs),
    Type.IQ1_S: (_iq1(32), _iq1_s),
    Type.IQ1_M: (_iq1(16), _iq1_m),
    Type.IQ2_XXS: (_grid_format(quants.IQ2_XXS, 32, 1 / 8), _iq2_xxs),
    Type.IQ2_XS: (_grid_format(quants.IQ2_XS, 16, 1 / 8), _iq2_xs),
    Type.IQ2_S: (_grid_format(quants.IQ2_S, 16, 1 / 8), _iq2_s),
    Type.IQ3_XXS: (_grid_format(quants.IQ3_XXS, 32, 1 / 4), _iq3_xxs),
    Type.IQ3_S: (_grid_format(quants.IQ3_S, 32, 1.0), _iq3_s),
}
