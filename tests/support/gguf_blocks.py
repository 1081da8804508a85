"""Random matrices of each of GGML's types, and what they hold by another's reading."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from despina.models.readers.gguf import block_types
from despina.models.readers.gguf.block_types import NewerType

KEPT_TYPES = [kind for kind in (*Type, *NewerType) if block_types.block_format(kind)]
#: Where a block's float16 scales are, if it is not one scale at the start.
_HALVES = {
    **{Type.Q2_K: (80, 82), Type.Q3_K: (108,), Type.Q4_K: (0, 2), Type.Q5_K: (0, 2)},
    **{Type.Q6_K: (208,), NewerType.PTQ1_0: (26,)},
}
#: Those that the package can make.
_MADE = (Type.F16, Type.BF16, Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.Q8_0, Type.MXFP4)
_MADE += (Type.F32, Type.TQ1_0, Type.TQ2_0)
_SIZES = {NewerType.Q2_0: (64, 18), NewerType.PQ2_0: (128, 34), NewerType.PTQ1_0: (128, 28)}
_SIZES |= gguf.GGML_QUANT_SIZES


def random_blocks(kind, shape, seed=0):
    """The bytes of a matrix of that type, whose weights are about as large as a real one's."""
    rng = np.random.default_rng(seed)
    if kind in _MADE:
        return gguf.quantize(rng.standard_normal(shape, np.float32) / shape[-1] ** 0.5, kind)
    length, num_bytes = _SIZES[kind]
    data = rng.integers(256, size=(*shape[:-1], shape[-1] // length * num_bytes), dtype=np.uint8)
    blocks = data.reshape(-1, num_bytes)
    if kind == Type.NVFP4:
        blocks[:, :4] = rng.integers(4, 16, (len(blocks), 4))
        return data
    spread = rng.uniform(0.5, 1.5, (len(blocks), 1))

    def set_scales(size):
        factors = (1, 1.5 if kind == Type.Q2_K else 8)
        for at, factor in zip(_HALVES.get(kind, (0,)), factors, strict=False):
            halves = (size * factor * spread).astype(np.float16)
            if kind == Type.IQ1_M:  # A nibble in each of the last four words.
                nibbles = halves.view(np.uint16) >> np.arange(0, 16, 4) & 15
                blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
            else:
                blocks[:, at : at + 2] = halves.view(np.uint8)

    set_scales(1)
    set_scales(shape[-1] ** -0.5 / dequantize(data, kind).std())
    return data


def dequantize(data, kind):
    """By the `gguf` package, and for the types that it lacks, as llama.cpp defines them."""
    if kind != Type.Q1_0 and not isinstance(kind, NewerType):
        return gguf.dequantize(data, kind)
    blocks = data.reshape(-1, _SIZES[kind][1])
    if kind == NewerType.PTQ1_0:
        runs = [(0, 16, 5), (16, 24, 5), (24, 26, 4)]
        places = [
            (at, 3**n) for start, end, k in runs for n in range(k) for at in range(start, end)
        ]
        levels = np.stack(
            [blocks[:, at].astype(int) * f % 256 * 3 // 256 - 1 for at, f in places], 1
        )
        scales = blocks[:, 26:]
    else:
        bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(int)
        levels = 2 * bits - 1 if kind == Type.Q1_0 else bits[:, ::2] + 2 * bits[:, 1::2] - 1
        scales = blocks[:, :2]
    return (levels * scales.view(np.float16)).astype(np.float32).reshape(*data.shape[:-1], -1)
