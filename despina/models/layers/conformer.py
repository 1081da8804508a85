"""The parts of a conformer, whose tokens are one recording's moments in order."""

import math
from dataclasses import dataclass

import numpy as np

from despina.models.graph import Graph, Values
from despina.models.layers.containers import SoftCap
from despina.models.layers.norm import LayerNorm
from despina.protocol.step import Floats


@dataclass(frozen=True)
class Subsample:
    """Convolutions over a spectrogram, each of which halves its frames and its bins."""

    channels: tuple[int, ...]
    epsilon: float

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        num_bins = x.width
        x = graph.op("Unsqueeze", x, graph.constant(np.array([0, 3])))._replace(width=1)
        for index, width in enumerate(self.channels):
            kernel = graph.parameter(f"{scope}layer{index}.conv.weight", width, x.width, 3, 3)
            x = graph.op("Transpose", x, perm=[0, 3, 1, 2])
            x = graph.op("Conv", x, kernel, pads=[1] * 4, strides=[2, 2])._replace(width=width)
            x = graph.op("Transpose", x, perm=[0, 2, 3, 1])
            norm = LayerNorm(f"layer{index}.norm", self.epsilon, bias=False)
            x, num_bins = graph.op("Relu", norm.emit(graph, x, scope)), -(-num_bins // 2)
        return graph.reshape(x, num_bins * x.width)


@dataclass(frozen=True)
class GatedConvolution:
    """A gated linear unit, and then each channel's own filter over the latest tokens."""

    size: int

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        both = graph.linear(x, {f"{scope}linear_start": 2 * x.width})
        values, gate = graph.split(both, [x.width] * 2)
        x = graph.op("Mul", values, graph.op("Sigmoid", gate))
        kernel = graph.parameter(f"{scope}depthwise_conv1d.weight", x.width, 1, self.size)
        batch_axis = graph.constant(np.array([0]))
        x = graph.op("Unsqueeze", graph.op("Transpose", x, perm=[1, 0]), batch_axis)
        x = graph.op("Conv", x, kernel, group=x.width, pads=[self.size - 1, 0])
        return graph.op("Transpose", graph.op("Squeeze", x, batch_axis), perm=[1, 0])


@dataclass(frozen=True)
class NearbyAttention:
    """Each token sees a few others, whose keys are shifted by a code for their distance."""

    num_heads: int
    #: How far back each one is that a token sees.
    distances: range
    #: For each, the position that its sinusoidal code is of. A negative one has no code.
    coded_as: range
    cap: float

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        heads, size = self.num_heads, x.width // self.num_heads
        qkv = graph.linear(x, {f"{scope}{letter}_proj": x.width for letter in "qkv"})
        queries, keys, values = graph.split(qkv, [x.width] * 3)
        gains = np.logaddexp(0, graph.weights.whole(f"{scope}per_dim_scale", (size,)))
        queries = graph.scale(graph.reshape(queries, 1, heads, size), gains / size**0.5 / np.log(2))
        keys = graph.scale(keys, math.log2(1 + math.e))

        # From here on, the axes are the token, the distance, the head and its values.
        seen, penalties = self._neighbours(graph, x)
        keys, values = (
            graph.op("Gather", graph.reshape(each, heads, size), seen) for each in (keys, values)
        )
        projection = graph.weights.whole(f"{scope}relative_k_proj.weight", (x.width, x.width))
        shifts = (self._codes(x.width) @ projection.T).reshape(-1, heads, size)
        keys = graph.op("Add", keys, graph.constant(shifts))
        scores = SoftCap(self.cap).emit(graph, _sum_of_products(graph, queries, keys, 3), scope)
        shares = graph.op("Softmax", graph.op("Add", scores, penalties), axis=1)
        attended = graph.reshape(_sum_of_products(graph, shares, values, 1), x.width)
        return graph.linear(attended, {f"{scope}post": x.width})

    def _neighbours(self, graph: Graph, x: Values) -> tuple[Values, Values]:
        """The tokens that each one sees, and what takes those past either end out of its scores."""
        zero, one = (graph.constant(np.array(number)) for number in (0, 1))
        count = graph.op("Gather", graph.op("Shape", x), zero)
        own = graph.reshape(graph.op("Range", Values(zero, 1), count, one), 1)
        wanted = graph.op("Sub", own, graph.constant(np.array(self.distances)))
        seen = graph.op("Clip", wanted, zero, graph.op("Sub", count, one))
        nothing, everything = (graph.constant(np.array(each, np.float32)) for each in (0, -1e9))
        penalties = graph.op("Where", graph.op("Equal", seen, wanted), nothing, everything)
        return seen, graph.reshape(penalties, len(self.distances), 1, 1)

    def _codes(self, width: int) -> Floats:
        positions = np.array(self.coded_as)[:, None]
        angles = positions * np.geomspace(1, 1e-4, width // 2)
        codes = np.hstack([np.sin(angles), np.cos(angles)])
        return np.where(positions >= 0, codes, 0).astype(np.float32)


def _sum_of_products(graph: Graph, x: Values, y: Values, axis: int) -> Values:
    return graph.op("ReduceSum", graph.op("Mul", x, y), graph.constant(np.array([axis])))
