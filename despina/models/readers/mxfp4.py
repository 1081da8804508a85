"""Unpacks MXFP4, in which gpt-oss's experts are published.

A matrix `x` is stored as `x_blocks`, with two 4-bit floats in each byte, and `x_scales`, with one
biased exponent for each 32 of them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ml_dtypes import float4_e2m1fn

from despina.models.readers.weights import Tensor
from despina.protocol.step import Floats
from despina.sources.files import damaged

_BLOCK_BYTES = 16
_EXPONENT_BIAS = 127
_LEVELS = np.arange(16, dtype=np.uint8).view(float4_e2m1fn).astype(np.float32)
#: By byte, its two values. The first is in the low half.
_PAIRS = np.stack([np.tile(_LEVELS, 16), np.repeat(_LEVELS, 16)], axis=1)


@dataclass(frozen=True)
class _Unpacked:
    """[experts, inputs, outputs], as an unpacked checkpoint has it."""

    blocks: Tensor
    scales: Tensor

    @property
    def path(self) -> Path:
        return self.blocks.path

    @property
    def shape(self) -> tuple[int, ...]:
        num_experts, outputs, num_blocks = self.scales.shape
        return num_experts, num_blocks * 2 * _BLOCK_BYTES, outputs

    def chunks(self, rows: int) -> Iterator[Floats]:
        for blocks, scales in zip(self.blocks.chunks(rows), self.scales.chunks(rows), strict=True):
            values = _PAIRS[blocks.astype(np.uint8)]
            values *= np.exp2(scales - _EXPONENT_BIAS)[..., None, None]
            yield values.reshape(*blocks.shape[:2], -1).transpose(0, 2, 1)


def is_part(name: str) -> bool:
    return name.endswith(("_proj_blocks", "_proj_scales"))


def unpack(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`stored`, with each pair of parts replaced by the matrix that they make."""
    tensors = {name: tensor for name, tensor in stored.items() if not is_part(name)}
    for part in filter(is_part, stored):
        name = part.rpartition("_")[0]
        blocks, scales = stored.get(f"{name}_blocks"), stored.get(f"{name}_scales")
        if not (
            blocks
            and scales
            and blocks.shape[:3] == scales.shape
            and blocks.shape[3:] == (_BLOCK_BYTES,)
        ):
            raise damaged(stored[part].path, f"the blocks and scales of {name} do not match")
        tensors[name] = _Unpacked(blocks, scales)
    return tensors
