"""Lays quantised weights out in panels for our own matmul. kernels/src/matmul.h draws them."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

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
    """A stored matrix, or those of several experts end to end, as the graph declares it."""

    graph: Path
    #: The codes, the scales and perhaps the zero points.
    tensors: Sequence[onnx.TensorProto]
    num_experts: int
    columns: int
    depth: int
    bits: int
    block_size: int
    #: Whether each panel takes half its columns from each half of a matrix.
    is_gated: bool = False

    def __post_init__(self) -> None:
        num_blocks = self.num_experts * self.columns * -(-self.depth // self.block_size)
        codes, *by_block = self.tensors
        sizes = [num_blocks * self.block_size * self.bits // 8] + [num_blocks] * len(by_block)
        if [math.prod(tensor.dims) for tensor in self.tensors] != sizes:
            raise SetupError(
                f"The weights {codes.name} in {self.graph} do not have the shape that their node "
                "declares. Convert the model again."
            )

    @classmethod
    def of_matmul(cls, node: onnx.NodeProto, wiring: Wiring, graph: Path) -> "Matrix | None":
        """None for a node that is left to ONNX Runtime."""
        if node.op_type != schema.BLOCK_MATMUL and not _is_plain(node, wiring):
            return None
        sizes = {"bits": 4} | attributes(node)
        tensors = [wiring.constants[name] for name in node.input[1:4] if name]
        return cls(graph, tensors, 1, sizes["N"], sizes["K"], sizes["bits"], sizes["block_size"])


class Layout(NamedTuple):
    """Where a matrix was packed, and what its values allowed."""

    offset: int
    #: At 8 bits, a column that repeats one scale is a single block.
    block_size: int
    #: The block size, had no blocks been joined.
    unjoined_block_size: int
    scale_bytes: int
    has_zero_points: int


class Packed(NamedTuple):
    weights: NDArray[np.uint8]
    layouts: list[Layout]


def pack(
    matrices: Sequence[Matrix], threads: int, allocate: Callable[[int], NDArray[np.uint8]]
) -> Packed:
    """Lays the matrices out end to end. `allocate` gives so many bytes of zeros."""
    with ThreadPoolExecutor(threads) as pool:
        packers = list(pool.map(_Packer, matrices))
        *offsets, size = accumulate((each.num_bytes for each in packers), initial=0)
        weights = allocate(size)
        layouts = pool.map(lambda packer, offset: packer.pack(weights, offset), packers, offsets)
        return Packed(weights, list(layouts))


class _Packer:
    def __init__(self, matrix: Matrix) -> None:
        shape, bits = (matrix.num_experts, matrix.columns, -1), matrix.bits
        parts = [read_tensor(matrix.graph, each).reshape(shape) for each in matrix.tensors[1:]]
        headers = np.stack(parts, axis=-1)
        headers[..., 1:] -= 2 ** (bits - 1)
        headers, size = _compact(headers, bits), matrix.block_size
        if bits == 4 and size > _MAX_4_BIT_BLOCK:
            size = math.gcd(size, _MAX_4_BIT_BLOCK)
            headers = headers.repeat(matrix.block_size // size, axis=2)
            headers = headers[:, :, : -(-matrix.depth // size)]
        self._matrix = matrix
        #: [experts, columns, blocks, 1 or 2], in the narrowest float that is exact: each block's
        #: scale, and its zero point less the middle code if it has one.
        self._headers = headers
        self._unjoined_block_size = size
        self._block_size = matrix.depth + -matrix.depth % size if headers.shape[2] == 1 else size
        self._header_bytes = headers.itemsize * headers.shape[3]
        self._code_bytes = self._block_size * bits // 8
        num_panels = matrix.num_experts * -(-matrix.columns // _PANEL)
        column_bytes = headers.shape[2] * (self._header_bytes + self._code_bytes)
        self.num_bytes: int = num_panels * _PANEL * column_bytes

    def pack(self, weights: NDArray[np.uint8], offset: int) -> Layout:
        matrix, stored = self._matrix, self._headers
        num_experts, columns, num_blocks, num_parts = stored.shape
        block_bytes = _PANEL * (self._header_bytes + self._code_bytes)
        target = weights[offset : offset + self.num_bytes]
        blocks = target.reshape(num_experts, -1, num_blocks, block_bytes)
        headers, lanes = np.split(blocks, [_PANEL * self._header_bytes], axis=-1)
        headers = headers.view(stored.dtype).reshape(*blocks.shape[:3], -1, _PANEL)
        lanes = lanes.view(np.uint32).reshape(*blocks.shape[:3], -1, _PANEL)
        codes = read_tensor(matrix.graph, matrix.tensors[0]).view(np.uint32)
        codes = codes.reshape(num_experts, columns, -1, self._code_bytes // codes.itemsize)
        for expert in range(num_experts):
            _fill_panels(headers[expert], stored[expert], matrix.is_gated)
            _fill_panels(lanes[expert], codes[expert, :, :num_blocks], matrix.is_gated)
        sizes = self._block_size, self._unjoined_block_size
        return Layout(offset, *sizes, stored.itemsize, has_zero_points=num_parts - 1)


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
