"""GGML's types of block, taken apart into codes and scales.

Those that our kernel has no layout for are unpacked to floats by the `gguf` package.
"""

from collections.abc import Callable
from functools import cache, partial

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from despina.models.quantization.blocks import BlockFormat, Blocks, Codes, Rows
from despina.models.readers.codes import MXFP4, mxfp4_blocks
from despina.protocol.step import Floats

#: Takes a format and a row of bytes for each of the file's blocks. Gives a row for each as well.
_Unpacker = Callable[[BlockFormat, Codes], Blocks]
#: A zero point must stay well inside float16's range.
_MAX_ZERO_POINT = 2**15


def block_format(kind: Type) -> BlockFormat | None:
    return _KEPT[kind][0] if kind in _KEPT else None


@cache
def can_unpack(kind: Type) -> bool:
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


@np.errstate(all="ignore")  # What a damaged file gives is refused later, with the tensor's name.
def unpack(data: Codes, kind: Type) -> Rows:
    """The last axis has the bytes of a row."""
    if kind not in _KEPT:
        return gguf.dequantize(data, kind)
    form, unpacker = _KEPT[kind]
    found = unpacker(form, data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1]))
    shape = (*data.shape[:-1], -1)
    scales, zero_points = found.scales.reshape(shape), found.zero_points.reshape(shape)
    return Blocks(form, found.codes.reshape(shape), scales, zero_points)


def _q8_0(form: BlockFormat, data: Codes) -> Blocks:
    return Blocks.symmetric(form, data[:, 2:] ^ np.uint8(128), _half(data, 0))


def _q4_or_q5(form: BlockFormat, data: Codes) -> Blocks:
    """A scale, perhaps a minimum, perhaps the codes' fifth bits, and their low four."""
    codes = _fields(data[:, -16:], 4, 16)
    if form.bits == 5:
        codes |= _fields(data[:, -20:-16], 1, 1, place=4)
    if form.has_zero_points:
        return _with_offsets(form, codes, _half(data, 0), _half(data, 2))
    return Blocks.symmetric(form, codes, _half(data, 0))


def _q3_k(form: BlockFormat, data: Codes) -> Blocks:
    codes = _fields(data[:, 32:96], 2, 32) | _fields(data[:, :32], 1, 32, place=2)
    steps = _fields(data[:, 96:104], 4, 8) | _fields(data[:, 104:108], 2, 4, place=4)
    scales = _half(data, 108) * (steps.view(np.int8) - 32)
    return Blocks.symmetric(BlockFormat(3, 16), codes, scales).widened(form)


def _q4_k_or_q5_k(form: BlockFormat, data: Codes) -> Blocks:
    codes = _fields(data[:, -128:], 4, 32)
    if form.bits == 5:
        codes |= _fields(data[:, 16:48], 1, 32, place=4)
    steps, depths = gguf.quants.Q4_K.get_scale_min(data[:, 4:16])
    return _with_offsets(form, codes, _half(data, 0) * steps, -_half(data, 2) * depths)


def _q6_k(form: BlockFormat, data: Codes) -> Blocks:
    codes = _fields(data[:, :128], 4, 64) | _fields(data[:, 128:192], 2, 32, place=4)
    return Blocks.symmetric(form, codes, _half(data, 208) * data[:, 192:208].view(np.int8))


def _mxfp4(_: BlockFormat, data: Codes) -> Blocks:
    return mxfp4_blocks(_fields(data[:, 1:], 4, 16), data[:, :1])


def _with_offsets(form: BlockFormat, codes: Codes, scales: Floats, offsets: Floats) -> Blocks:
    """Of weights that are `code * scale + offset`."""
    # Where the scale is as good as zero, every weight is the offset: one step of that size.
    is_flat = np.abs(offsets) >= _MAX_ZERO_POINT * np.abs(scales)
    codes.reshape(*scales.shape, -1)[is_flat] = 1
    zero_points = np.where(is_flat, np.float32(0), -offsets / scales)
    return Blocks(form, codes, np.where(is_flat, offsets, scales), zero_points)


def _half(data: Codes, at: int) -> Floats:
    return data[:, at : at + 2].view(np.float16).astype(np.float32)


def _fields(data: Codes, bits: int, run: int, place: int = 0) -> Codes:
    """Each run of bytes gives its lowest fields first, then the next ones up, and so on.

    They are moved up by `place` bits.
    """
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = data.reshape(len(data), -1, 1, run) >> shifts & np.uint8(2**bits - 1)
    return fields.reshape(len(data), -1) << np.uint8(place)


_with_zero_points = partial(BlockFormat, has_zero_points=True)
_KEPT: dict[Type, tuple[BlockFormat, _Unpacker]] = {
    Type.Q4_0: (BlockFormat(4, 32), _q4_or_q5),
    Type.Q4_1: (_with_zero_points(4, 32), _q4_or_q5),
    Type.Q5_0: (BlockFormat(5, 32), _q4_or_q5),
    Type.Q5_1: (_with_zero_points(5, 32), _q4_or_q5),
    Type.Q8_0: (BlockFormat(8, 32), _q8_0),
    # Only codes of six bits may have blocks this small.
    Type.Q3_K: (BlockFormat(6, 16), _q3_k),
    Type.Q4_K: (_with_zero_points(4, 32), _q4_k_or_q5_k),
    Type.Q5_K: (_with_zero_points(5, 32), _q4_k_or_q5_k),
    Type.Q6_K: (BlockFormat(6, 16), _q6_k),
    Type.MXFP4: (MXFP4, _mxfp4),
}
