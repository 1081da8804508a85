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
    """A stored matrix. At 8 bits, a column that repeats one scale counts as a single block."""

    graph: Path
    codes: onnx.TensorProto
    scales: NDArray[Any]  # [columns, blocks], in the narrowest float that holds them exactly
    depth: int
    bits: int
    stored_block_size: int

    @classmethod
    def read(cls, node: onnx.NodeProto, wiring: Wiring, graph: Path) -> "Matrix | None":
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
        num_blocks = shape["N"] * -(-shape["K"] // block_size)
        sizes = np.prod(scales.dims), np.prod(codes.dims)
        if sizes != (num_blocks, num_blocks * block_size * bits // 8):
            raise SetupError(
                f"The weights of {node.name} in {graph} do not have the shape that the node "
                "declares. Convert the model again."
            )
        values = _compact(read_tensor(graph, scales).reshape(shape["N"], -1), bits)
        if bits == 4 and block_size > _MAX_4_BIT_BLOCK:
            smaller = math.gcd(block_size, _MAX_4_BIT_BLOCK)
            values = values.repeat(block_size // smaller, axis=1)[:, : -(-shape["K"] // smaller)]
            block_size = smaller
        return cls(graph, codes, values, shape["K"], bits, block_size)

    @property
    def columns(self) -> int:
        return len(self.scales)

    @property
    def block_size(self) -> int:
        is_single = self.scales.shape[1] == 1
        return (
            self.depth + -self.depth % self.stored_block_size
            if is_single
            else self.stored_block_size
        )

    def packed_bytes(self) -> int:
        column_bytes = self.scales.shape[1] * (self.scales.itemsize + self._block_bytes)
        return int(-(-self.columns // _PANEL) * _PANEL * column_bytes)

    def pack(self, target: NDArray[np.uint8], gated: bool) -> None:
        """With `gated`, each panel takes half its columns from each half of the matrix."""
        num_blocks, scale_bytes = self.scales.shape[1], _PANEL * self.scales.itemsize
        blocks = target.reshape(-1, num_blocks, scale_bytes + _PANEL * self._block_bytes)
        scales = blocks[..., :scale_bytes].view(self.scales.dtype)
        lanes = blocks[..., scale_bytes:].view(np.uint32).reshape(*blocks.shape[:2], -1, _PANEL)
        codes = read_tensor(self.graph, self.codes).view(np.uint32)
        codes = codes.reshape(self.columns, -1, self._block_bytes // codes.itemsize)
        _fill_panels(scales, self.scales, gated)
        _fill_panels(lanes, codes[:, :num_blocks], gated)

    @property
    def _block_bytes(self) -> int:
        return self.block_size * self.bits // 8


def _compact(scales: NDArray[np.float32], bits: int) -> NDArray[Any]:
    if bits == 8 and (scales == scales[:, :1]).all():
        return np.array(scales[:, :1])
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
