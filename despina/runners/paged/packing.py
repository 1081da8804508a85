"""Lays `MatMulNBits` weights out in panels for our own matmul. kernels/src/matmul.h draws them."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from despina.errors import SetupError
from despina.runners.paged.wiring import Wiring
from despina.runners.stored import attributes, read_tensor

_PANEL = 32
_STRIP = 32
_MAX_4_BIT_BLOCK = 64
_INT8_ACCURACY = 4


@dataclass(frozen=True)
class Matrix:
    """A stored matrix, or those of several experts end to end.

    At 8 bits, a column that repeats one scale counts as a single block.
    """

    graph: Path
    codes: onnx.TensorProto
    scales: NDArray[Any]  # [experts, columns, blocks], in the narrowest float that is exact
    depth: int
    bits: int
    stored_block_size: int

    @classmethod
    def of_matmul(cls, node: onnx.NodeProto, wiring: Wiring, graph: Path) -> "Matrix | None":
        """None for a node that is left to ONNX Runtime, such as one with zero points."""
        if node.op_type != "MatMulNBits" or any(node.input[3:5]):
            return None
        shape = {"bits": 4, "accuracy_level": 0} | attributes(node)
        codes, scales = (wiring.constants.get(name) for name in node.input[1:3])
        if not (codes and scales and scales.data_type == onnx.TensorProto.FLOAT):
            return None
        bits, block_size = shape["bits"], shape["block_size"]
        if bits not in (4, 8) or block_size % _STRIP or shape["accuracy_level"] != _INT8_ACCURACY:
            return None
        return cls.read(graph, codes, scales, (1, shape["N"], shape["K"]), bits, block_size)

    @classmethod
    def read(
        cls,
        graph: Path,
        codes: onnx.TensorProto,
        scales: onnx.TensorProto,
        shape: tuple[int, int, int],
        bits: int,
        block_size: int,
    ) -> "Matrix":
        """`shape` is the number of experts, and each one's columns and depth."""
        num_experts, columns, depth = shape
        num_blocks = num_experts * columns * -(-depth // block_size)
        sizes = math.prod(scales.dims), math.prod(codes.dims)
        if sizes != (num_blocks, num_blocks * block_size * bits // 8):
            raise SetupError(
                f"The weights {codes.name} in {graph} do not have the shape that their node "
                "declares. Convert the model again."
            )
        values = _compact(read_tensor(graph, scales).reshape(num_experts, columns, -1), bits)
        if bits == 4 and block_size > _MAX_4_BIT_BLOCK:
            smaller = math.gcd(block_size, _MAX_4_BIT_BLOCK)
            values = values.repeat(block_size // smaller, axis=-1)[..., : -(-depth // smaller)]
            block_size = smaller
        return cls(graph, codes, values, depth, bits, block_size)

    @property
    def columns(self) -> int:
        return int(self.scales.shape[1])

    @property
    def block_size(self) -> int:
        is_single = self.scales.shape[-1] == 1
        return (
            self.depth + -self.depth % self.stored_block_size
            if is_single
            else self.stored_block_size
        )

    def packed_bytes(self) -> int:
        num_experts, columns, num_blocks = self.scales.shape
        column_bytes = num_blocks * (self.scales.itemsize + self._block_bytes)
        return int(num_experts * -(-columns // _PANEL) * _PANEL * column_bytes)

    def pack(self, target: NDArray[np.uint8], gated: bool) -> None:
        """With `gated`, each panel takes half its columns from each half of a matrix."""
        num_experts, columns, num_blocks = self.scales.shape
        scale_bytes = _PANEL * self.scales.itemsize
        block_bytes = scale_bytes + _PANEL * self._block_bytes
        blocks = target.reshape(num_experts, -1, num_blocks, block_bytes)
        scales = blocks[..., :scale_bytes].view(self.scales.dtype)
        lanes = blocks[..., scale_bytes:].view(np.uint32).reshape(*blocks.shape[:3], -1, _PANEL)
        codes = read_tensor(self.graph, self.codes).view(np.uint32)
        codes = codes.reshape(num_experts, columns, -1, self._block_bytes // codes.itemsize)
        for expert in range(num_experts):
            _fill_panels(scales[expert], self.scales[expert], gated)
            _fill_panels(lanes[expert], codes[expert, :, :num_blocks], gated)

    @property
    def _block_bytes(self) -> int:
        return self.block_size * self.bits // 8


def _compact(scales: NDArray[np.float32], bits: int) -> NDArray[Any]:
    if bits == 8 and (scales == scales[..., :1]).all():
        return np.array(scales[..., :1])
    with np.errstate(over="ignore"):
        halves = np.array(scales, np.float16)
    return halves if (halves == scales).all() else scales


def _fill_panels(panels: NDArray[Any], columns: NDArray[Any], gated: bool) -> None:
    """Copies columns[column, ...] to panels[panel, ..., column within the panel]."""
    parts = 2 if gated else 1
    width = _PANEL // parts
    targets = np.split(np.moveaxis(panels, -1, 1), parts, axis=1)
    for target, source in zip(targets, np.split(columns, parts), strict=True):
        whole, rest = divmod(len(source), width)
        target[:whole] = source[: whole * width].reshape(whole, *target.shape[1:])
        target[whole:, :rest] = source[whole * width :]
