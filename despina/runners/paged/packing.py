"""Lays quantised weights out in panels for our own matmul. kernels/src/matmul.h draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from despina.errors import SetupError
from despina.kernels import schema
from despina.runners.paged.wiring import Wiring
from despina.runners.stored import attributes, read_tensor

_PANEL = 32
_MAX_4_BIT_BLOCK = 64
_INT8_ACCURACY = 4


@dataclass(frozen=True)
class Matrix:
    """A stored matrix, or those of several experts end to end.

    At 8 bits, a column that repeats one scale counts as a single block.
    """

    graph: Path
    codes: onnx.TensorProto
    #: [experts, columns, blocks, 1 or 2], in the narrowest float that is exact: each block's scale,
    #: and its zero point less the middle code if it has one.
    headers: NDArray[Any]
    depth: int
    bits: int
    stored_block_size: int

    @classmethod
    def of_matmul(cls, node: onnx.NodeProto, wiring: Wiring, graph: Path) -> "Matrix | None":
        """None for a node that is left to ONNX Runtime."""
        if node.op_type != schema.BLOCK_MATMUL and not _is_plain(node, wiring):
            return None
        sizes = {"bits": 4} | attributes(node)
        tensors = [wiring.constants[name] for name in node.input[1:4] if name]
        shape = 1, sizes["N"], sizes["K"]
        return cls.read(graph, tensors, shape, sizes["bits"], sizes["block_size"])

    @classmethod
    def read(
        cls,
        graph: Path,
        tensors: Sequence[onnx.TensorProto],
        shape: tuple[int, int, int],
        bits: int,
        block_size: int,
    ) -> "Matrix":
        """`tensors` are the codes, the scales and perhaps the zero points.

        `shape` is the number of experts, and each one's columns and depth.
        """
        codes, *by_block = tensors
        num_experts, columns, depth = shape
        num_blocks = num_experts * columns * -(-depth // block_size)
        sizes = [num_blocks * block_size * bits // 8] + [num_blocks] * len(by_block)
        if [math.prod(tensor.dims) for tensor in tensors] != sizes:
            raise SetupError(
                f"The weights {codes.name} in {graph} do not have the shape that their node "
                "declares. Convert the model again."
            )
        parts = [read_tensor(graph, each).reshape(num_experts, columns, -1) for each in by_block]
        headers = np.stack(parts, axis=-1)
        headers[..., 1:] -= 2 ** (bits - 1)
        headers = _compact(headers, bits)
        if bits == 4 and block_size > _MAX_4_BIT_BLOCK:
            smaller = math.gcd(block_size, _MAX_4_BIT_BLOCK)
            headers = headers.repeat(block_size // smaller, axis=2)[:, :, : -(-depth // smaller)]
            block_size = smaller
        return cls(graph, codes, headers, depth, bits, block_size)

    @property
    def columns(self) -> int:
        return int(self.headers.shape[1])

    @property
    def scale_bytes(self) -> int:
        return self.headers.itemsize

    @property
    def has_zero_points(self) -> bool:
        return bool(self.headers.shape[3] == 2)

    @property
    def block_size(self) -> int:
        is_single = self.headers.shape[2] == 1
        return (
            self.depth + -self.depth % self.stored_block_size
            if is_single
            else self.stored_block_size
        )

    def packed_bytes(self) -> int:
        num_experts, columns, num_blocks, _ = self.headers.shape
        column_bytes = num_blocks * (self._header_bytes + self._block_bytes)
        return int(num_experts * -(-columns // _PANEL) * _PANEL * column_bytes)

    def pack(self, target: NDArray[np.uint8], gated: bool) -> None:
        """With `gated`, each panel takes half its columns from each half of a matrix."""
        num_experts, columns, num_blocks, _ = self.headers.shape
        block_bytes = _PANEL * (self._header_bytes + self._block_bytes)
        blocks = target.reshape(num_experts, -1, num_blocks, block_bytes)
        headers, lanes = np.split(blocks, [_PANEL * self._header_bytes], axis=-1)
        headers = headers.view(self.headers.dtype).reshape(*blocks.shape[:3], -1, _PANEL)
        lanes = lanes.view(np.uint32).reshape(*blocks.shape[:3], -1, _PANEL)
        codes = read_tensor(self.graph, self.codes).view(np.uint32)
        codes = codes.reshape(num_experts, columns, -1, self._block_bytes // codes.itemsize)
        for expert in range(num_experts):
            _fill_panels(headers[expert], self.headers[expert], gated)
            _fill_panels(lanes[expert], codes[expert, :, :num_blocks], gated)

    @property
    def _header_bytes(self) -> int:
        return self.scale_bytes * (1 + self.has_zero_points)

    @property
    def _block_bytes(self) -> int:
        return self.block_size * self.bits // 8


def _is_plain(node: onnx.NodeProto, wiring: Wiring) -> bool:
    """Whether it is a `MatMulNBits` that means the same as a `BlockMatMul`."""
    if node.op_type != "MatMulNBits" or any(node.input[3:5]):
        return False
    sizes = {"bits": 4, "accuracy_level": 0} | attributes(node)
    codes, scales = (wiring.constants.get(name) for name in node.input[1:3])
    return bool(
        codes
        and scales
        and scales.data_type == onnx.TensorProto.FLOAT
        and sizes["bits"] in (4, 8)
        and sizes["block_size"] % schema.run_length(sizes["bits"]) == 0
        and sizes["accuracy_level"] == _INT8_ACCURACY
    )


def _compact(headers: NDArray[np.float32], bits: int) -> NDArray[Any]:
    if bits == 8 and headers.shape[3] == 1 and (headers == headers[:, :, :1]).all():
        return np.array(headers[:, :, :1])
    with np.errstate(over="ignore"):
        halves = np.array(headers, np.float16)
    return halves if (halves == headers).all() else headers


def _fill_panels(panels: NDArray[Any], columns: NDArray[Any], gated: bool) -> None:
    """Copies columns[column, ...] to panels[panel, ..., column within the panel]."""
    parts = 2 if gated else 1
    width = _PANEL // parts
    targets = np.split(np.moveaxis(panels, -1, 1), parts, axis=1)
    for target, source in zip(targets, np.split(columns, parts), strict=True):
        whole, rest = divmod(len(source), width)
        target[:whole] = source[: whole * width].reshape(whole, *target.shape[1:])
        target[whole:, :rest] = source[whole * width :]
