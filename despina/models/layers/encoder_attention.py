"""Self-attention in both directions, over a whole text or picture."""

import math
from dataclasses import dataclass

import numpy as np

from despina.kernels import encoder_schema
from despina.models.graph import Graph, Values
from despina.models.layers.norm import RmsNorm
from despina.models.layers.rope import Rope


@dataclass(frozen=True)
class DistanceBias:
    """T5's learned score for each head and distance. Longer distances share wider buckets."""

    #: In full, since every layer reads the same one.
    name: str
    num_buckets: int = 32
    max_distance: int = 128

    def table(self, graph: Graph, num_heads: int) -> str:
        return graph.once(self, lambda: self._emit(graph, num_heads))

    def _emit(self, graph: Graph, num_heads: int) -> str:
        learned = graph.weights.whole(f"{self.name}.weight", (self.num_buckets, num_heads))
        distances = range(-self.max_distance, self.max_distance + 1)
        return graph.constant(learned[list(map(self._bucket, distances))].T)

    def _bucket(self, distance: int) -> int:
        each_way, exact, size = self.num_buckets // 2, self.num_buckets // 4, abs(distance)
        if size > exact:
            share = math.log2(size / exact) / math.log2(self.max_distance / exact)
            size = min(exact + int(share * (each_way - exact)), each_way - 1)
        return size + each_way * (distance > 0)


@dataclass(frozen=True)
class EncoderAttention:
    num_heads: int
    head_size: int
    #: Of queries, keys and values. One name if the checkpoint has fused the three.
    inputs: tuple[str, ...]
    output: str
    bias: bool = True
    rope: Rope | None = None
    #: The tokens that are seen on each side.
    window: int | None = None
    distance_bias: DistanceBias | None = None
    #: Where there are fewer than `num_heads`.
    num_kv_heads: int | None = None
    #: For queries, keys and values, in that order, as far as there are any. Each is of one head.
    head_norms: tuple[RmsNorm, ...] = ()
    #: Multiplies the scores. None is 1 / sqrt(head_size).
    scale: float | None = None
    #: Whether rope turns each half of a head as if it were a head of its own.
    turns_halves_apart: bool = False

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        node = encoder_schema.attention(
            self._project(graph, x, scope).name,
            f"{scope}attended",
            num_heads=self.num_heads,
            head_size=self.head_size,
            rotary=self.rope.angles(graph) if self.rope else None,
            window=self.window,
            distance_bias=self.distance_bias.table(graph, self.num_heads)
            if self.distance_bias
            else "",
        )
        attended = Values(graph.writer.add(node), self.num_heads * self.head_size)
        return graph.linear(attended, {scope + self.output: x.width}, self.bias)

    def _project(self, graph: Graph, x: Values, scope: str) -> Values:
        """The operator takes a key and a value for each query, and scales in one way only."""
        num_kv_heads, size = self.num_kv_heads or self.num_heads, self.head_size
        widths = [heads * size for heads in (self.num_heads, num_kv_heads, num_kv_heads)]
        stored_widths = widths if len(self.inputs) > 1 else [sum(widths)]
        modules = dict(zip((scope + name for name in self.inputs), stored_widths, strict=True))
        qkv = graph.linear(x, modules, self.bias)
        is_plain = not (self.head_norms or self.scale or self.turns_halves_apart)
        if num_kv_heads == self.num_heads and is_plain:
            return qkv

        parts = [graph.reshape(part, part.width // size, size) for part in graph.split(qkv, widths)]
        for at, norm in enumerate(self.head_norms):
            parts[at] = norm.emit(graph, parts[at], scope)
        if self.turns_halves_apart:
            order = graph.constant(np.arange(size).reshape(2, 2, -1).swapaxes(0, 1).ravel())
            parts[:2] = [graph.op("Gather", part, order, axis=2) for part in parts[:2]]
        queries = graph.scale(parts[0], self.scale * size**0.5 if self.scale else 1)
        shared = graph.constant(np.arange(self.num_heads) * num_kv_heads // self.num_heads)
        keys, values = (graph.op("Gather", part, shared, axis=1) for part in parts[1:])
        return graph.reshape(graph.op("Concat", queries, keys, values, axis=1), 3 * widths[0])
