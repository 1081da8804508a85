"""From a tile's pixels to a row for each patch, and from patches to tokens.

Patches lie row by row. `Patches` comes first, and makes the tensors that say where each one is.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from despina.kernels import schema
from despina.models.graph import Graph, Values
from despina.models.layers.rope import Rope
from despina.models.quantization.matrices import FloatMatrix

#: int64 [2]: the rows and the columns of patches.
_GRID = "patch_grid"
ROW, COLUMN = 0, 1

Rgb = tuple[float, float, float]


@dataclass(frozen=True)
class Patches:
    """A patch's values are its pixels, row by row, each with the three channels of each frame."""

    size: int
    #: A pixel becomes `(value * factor - mean) / std`.
    factor: float
    mean: Rgb
    std: Rgb
    #: A still picture stands for every one of them.
    frames: int = 1
    #: Pixels past this are not seen.
    edge: int | None = None

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        if self.edge:
            x = _op(graph, "Slice", x, [0, 0], [self.edge, self.edge])
        x = _op(graph, "Expand", _op(graph, "Reshape", x, [0, 0, -1, 3]), [1, 1, self.frames, 1])
        patches = _squares(graph, x._replace(width=3 * self.frames), self.size)
        _locate(graph, patches)
        x = graph.op("Cast", graph.reshape(patches, patches.width), to=TensorProto.FLOAT)
        for op_type, operand in {"Mul": self.factor, "Sub": self.mean, "Div": self.std}.items():
            # As wide as a patch, since the runtime is slow to repeat a few values.
            row = np.resize(np.array(operand, np.float32), x.width)
            x = graph.op(op_type, x, graph.constant(row))
        return x


@dataclass(frozen=True)
class PatchEmbedding:
    """A convolution whose stride is its size, and so a matmul of each patch. It stays in floats."""

    name: str
    width: int
    #: The shape of one output's weights: [channels, perhaps frames, height, width], or flat.
    kernel: tuple[int, ...]
    bias: bool = True

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        name, shape = scope + self.name, (self.width, x.width)
        weight = graph.weights.whole(f"{name}.weight", (self.width, *self.kernel))
        if len(self.kernel) > 1:
            weight = weight.reshape(self.width, 3, -1, *self.kernel[-2:]).transpose(0, 3, 4, 2, 1)
        matrix = FloatMatrix(graph.writer, shape, graph.writer.store([weight.reshape(shape)]))
        x = Values(graph.writer.add(matrix.multiply(x.name, name)), self.width)
        return graph.op("Add", x, graph.parameter(f"{name}.bias", x.width)) if self.bias else x


@dataclass(frozen=True)
class GridPositions:
    """Adds a square table of learned positions, stretched over the tile like a picture."""

    name: str
    side: int
    aligns_corners: bool = False

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        name, writer = scope + self.name, graph.writer
        table = graph.weights.whole(f"{name}.weight", (self.side**2, x.width))
        planes = writer.view(name, writer.store([table.T]), (1, x.width, self.side, self.side))
        sizes = _op(graph, "Concat", _constant(graph, [1, x.width]), _GRID, axis=0)
        how: dict[str, Any] = {"antialias": 1, "exclude_outside": 1}
        if self.aligns_corners:
            how = {"coordinate_transformation_mode": "align_corners"}
        stretched = graph.op("Resize", x._replace(name=planes), "", "", sizes, mode="linear", **how)
        rows = graph.op("Transpose", _op(graph, "Reshape", stretched, [x.width, -1]))
        return graph.op("Add", x, rows)


@dataclass(frozen=True)
class AxisPositions:
    """Adds a learned vector for a patch's column, and another for its row."""

    name: str
    count: int
    #: Whether the table is [2, count, width], and not [count, 2, width].
    is_by_axis: bool

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        name, writer = scope + self.name, graph.writer
        shape = (2, self.count) if self.is_by_axis else (self.count, 2)
        tables = graph.weights.whole(name, (*shape, x.width)).swapaxes(0, 1 - self.is_by_axis)
        for axis, table in zip((COLUMN, ROW), tables, strict=True):
            stored = Values(writer.view(f"{name}.{axis}", writer.store([table]), table.shape), 1)
            places = _op(graph, "Gather", Values(schema.ROPE_POSITIONS, 1), axis, axis=1)
            x = graph.op("Add", x, graph.op("Gather", stored, places))
        return x


@dataclass(frozen=True)
class Merge:
    """Lays each square of `size` by `size` patches side by side, as one row."""

    size: int
    #: Whether a channel's values stay together, in place of a patch's.
    is_by_channel: bool = False

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        shape = _op(graph, "Concat", Values(_GRID, 1), [x.width], axis=0)
        squares = _squares(graph, graph.op("Reshape", x, shape), self.size)
        if not self.is_by_channel:
            return graph.reshape(squares, squares.width)
        by_patch = graph.reshape(squares, self.size**2, x.width)
        return graph.reshape(graph.op("Transpose", by_patch, perm=[0, 2, 1]), squares.width)


@dataclass(frozen=True)
class AveragePool:
    """Makes one row of each square of `size` by `size` patches."""

    size: int

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        squares = graph.reshape(Merge(self.size).emit(graph, x, scope), self.size**2, x.width)
        return _op(graph, "ReduceMean", squares, [1], keepdims=0)


def grid_rope(
    theta: float, head_size: int, axes: tuple[int, int], alternates: bool = False
) -> Rope:
    """Half of a head turns by each axis. They have the same frequencies, or every other one."""
    steps = np.arange(head_size // 4)
    exponents = np.concatenate([steps, steps + alternates / 2]) / len(steps)
    return Rope(tuple(theta**-exponents), 1, 0, axes=tuple(np.repeat(axes, len(steps)).tolist()))


def _squares(graph: Graph, cells: Values, size: int) -> Values:
    """From [height, width, values] to [height / size, width / size, each square's values]."""
    strips = _op(graph, "Reshape", cells, [0, -1, size * cells.width])
    columns = graph.op("Transpose", strips, perm=[1, 0, 2])
    squares = _op(graph, "Reshape", columns, [0, -1, size**2 * cells.width])
    return graph.op("Transpose", squares, perm=[1, 0, 2])._replace(width=size**2 * cells.width)


def _locate(graph: Graph, patches: Values) -> None:
    """A tile is one sequence, whose rope positions are each patch's row and column."""
    step, op = partial(_op, graph), graph.writer.op
    grid = Values(op("Shape", [patches.name], _GRID, end=2), 1)
    count, columns = step("ReduceProd", grid), step("Gather", grid, COLUMN)
    starts = step("Concat", _constant(graph, [0]), count, axis=0)
    op("Cast", [starts.name], schema.SEQUENCE_STARTS, to=TensorProto.INT32)
    numbers = graph.reshape(step("Range", _constant(graph, 0), step("Squeeze", count), 1), 1)
    both = [step(op_type, numbers, columns).name for op_type in ("Div", "Mod")]
    op("Concat", both, schema.ROPE_POSITIONS, axis=1)


def _constant(graph: Graph, numbers: int | list[int]) -> Values:
    return Values(graph.constant(np.array(numbers)), 1)


def _op(
    graph: Graph, op_type: str, x: Values, *others: Values | str | int | list[int], **settings: Any
) -> Values:
    """As `graph.op`, with whole numbers for constants."""
    inputs = (_constant(graph, each) if isinstance(each, int | list) else each for each in others)
    return graph.op(op_type, x, *inputs, **settings)
