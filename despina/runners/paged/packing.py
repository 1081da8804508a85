"""Lays weights that are stored as rows of codes out in panels, for our own matmul."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from despina.errors import SetupError
from despina.kernels import schema
from despina.kernels.panels import MAX_4_BIT_BLOCK, RUN, PackedRows, WeightFormat
from despina.runners.paged.wiring import Wiring
from despina.runners.stored import attributes, read_tensor

_INT8_ACCURACY = 4


@dataclass(frozen=True)
class Matrix:
    """A stored matrix, or those of several experts end to end, as the graph declares it."""

    graph: Path
    #: The codes, the scales and perhaps the zero points. Or else one tensor, of whole panels.
    tensors: Sequence[onnx.TensorProto]
    num_experts: int
    columns: int
    depth: int
    form: WeightFormat
    #: Whether each panel takes half its columns from each half of a matrix.
    is_gated: bool = False

    @property
    def is_in_panels(self) -> bool:
        return len(self.tensors) == 1

    def __post_init__(self) -> None:
        form, (codes, *by_block) = self.form, self.tensors
        num_blocks = self.num_experts * self.columns * -(-self.depth // form.block_size)
        sizes = [num_blocks * form.block_size * form.bits // 8] + [num_blocks] * len(by_block)
        if self.is_in_panels:
            sizes = [self.num_experts * math.prod(form.panels_shape(self.columns, self.depth))]
        if [math.prod(tensor.dims) for tensor in self.tensors] != sizes:
            raise SetupError(
                f"The weights {codes.name} in {self.graph} do not have the shape that their node "
                "declares. Convert the model again."
            )

    @classmethod
    def of_node(cls, node: onnx.NodeProto, wiring: Wiring, graph: Path) -> "Matrix | None":
        """None for a node that is left to ONNX Runtime."""
        keys = attributes(node)
        if node.op_type in (schema.PANEL_MATMUL, schema.PANEL_GATHER):
            form, names = WeightFormat.from_json(keys["format"]), node.input[1:2]
        elif node.op_type == schema.BLOCK_MATMUL or _is_plain(node, wiring):
            form, names = WeightFormat(keys.get("bits", 4), keys["block_size"]), node.input[1:4]
        else:
            return None
        tensors = [wiring.constants[name] for name in names if name]
        return cls(graph, tensors, 1, keys["N"], keys["K"], form, bool(keys.get("is_gated")))


class PanelLayout(NamedTuple):
    """Where a matrix was packed, and what its values allowed."""

    offset: int
    #: At 8 bits, a column that repeats one scale is a single block.
    block_size: int
    #: The block size, had no blocks been joined.
    unjoined_block_size: int
    scale_bytes: int
    has_zero_points: int

    @classmethod
    def of(cls, form: WeightFormat, offset: int, unjoined_block_size: int = 0) -> "PanelLayout":
        sizes = form.block_size, unjoined_block_size or form.block_size
        return cls(offset, *sizes, form.scale_bytes, int(form.has_zero_points))

    def applied_to(self, form: WeightFormat) -> WeightFormat:
        return replace(
            form,
            block_size=self.block_size,
            scale_bytes=self.scale_bytes,
            has_zero_points=bool(self.has_zero_points),
        )


class Packed(NamedTuple):
    weights: NDArray[np.uint8]
    layouts: list[PanelLayout]


def pack(
    matrices: Sequence[Matrix], threads: int, allocate: Callable[[int], NDArray[np.uint8]]
) -> Packed:
    """Lays the matrices out end to end. `allocate` gives so many bytes of zeros."""
    with ThreadPoolExecutor(threads) as pool:
        packers = list(pool.map(_prepare, matrices))
        *offsets, size = accumulate((each.num_bytes for each in packers), initial=0)
        weights = allocate(size)
        layouts = pool.map(lambda packer, offset: packer.pack(weights, offset), packers, offsets)
        return Packed(weights, list(layouts))


class _Packer:
    def __init__(self, matrix: Matrix) -> None:
        shape, bits = (matrix.num_experts, matrix.columns, -1), matrix.form.bits
        parts = [read_tensor(matrix.graph, each).reshape(shape) for each in matrix.tensors[1:]]
        headers = np.stack(parts, axis=-1)
        headers[..., 1:] -= matrix.form.zero_code
        headers, size = _compact(headers, bits), matrix.form.block_size
        if bits == 4 and size > MAX_4_BIT_BLOCK:
            size = math.gcd(size, MAX_4_BIT_BLOCK)
            headers = headers.repeat(matrix.form.block_size // size, axis=2)
            headers = headers[:, :, : -(-matrix.depth // size)]
        self._matrix = matrix
        #: [experts, columns, blocks, 1 or 2], in the narrowest float that is exact: each block's
        #: scale, and its zero point less the middle code if it has one.
        self._headers = headers
        self._unjoined_block_size = size
        size = matrix.depth + -matrix.depth % size if headers.shape[2] == 1 else size
        self._form = WeightFormat(bits, size, len(parts) > 1, scale_bytes=headers.itemsize)
        self._shape = matrix.num_experts, *self._form.panels_shape(matrix.columns, matrix.depth)
        self.num_bytes = math.prod(self._shape)

    def pack(self, weights: NDArray[np.uint8], offset: int) -> PanelLayout:
        matrix, form = self._matrix, self._form
        target = weights[offset : offset + self.num_bytes].reshape(self._shape)
        codes = read_tensor(matrix.graph, matrix.tensors[0]).view(np.uint32)
        codes = codes.reshape(*self._headers.shape[:2], -1, form.block_size * form.bits // 32)
        for panels, headers, lanes in zip(target, self._headers, codes, strict=True):
            PackedRows(headers, [lanes[:, : headers.shape[1]]]).fill(panels, matrix.is_gated)
        return PanelLayout.of(form, offset, self._unjoined_block_size)


class _Copier:
    def __init__(self, matrix: Matrix) -> None:
        self._matrix = matrix
        self.num_bytes: int = math.prod(matrix.tensors[0].dims)

    def pack(self, weights: NDArray[np.uint8], offset: int) -> PanelLayout:
        matrix = self._matrix
        weights[offset : offset + self.num_bytes] = read_tensor(matrix.graph, matrix.tensors[0])
        return PanelLayout.of(matrix.form, offset)


def _prepare(matrix: Matrix) -> _Packer | _Copier:
    return _Copier(matrix) if matrix.is_in_panels else _Packer(matrix)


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
        and sizes["block_size"] % RUN == 0
        and sizes["accuracy_level"] == _INT8_ACCURACY
    )


def _compact(headers: NDArray[np.float32], bits: int) -> NDArray[Any]:
    if bits == 8 and headers.shape[3] == 1 and (headers == headers[:, :, :1]).all():
        return np.array(headers[:, :, :1])
    with np.errstate(over="ignore"):
        halves = np.array(headers, np.float16)
    return halves if (halves == headers).all() else headers
