"""Self-attention in both directions, over a whole text."""

import math
from dataclasses import dataclass

from despina.kernels import encoder_schema
from despina.models.graph import Graph, Values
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

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        modules = {scope + name: 3 * x.width // len(self.inputs) for name in self.inputs}
        node = encoder_schema.attention(
            graph.linear(x, modules, self.bias).name,
            f"{scope}attended",
            num_heads=self.num_heads,
            head_size=self.head_size,
            rotary=self.rope.angles(graph) if self.rope else None,
            window=self.window,
            distance_bias=self.distance_bias.table(graph, self.num_heads)
            if self.distance_bias
            else "",
        )
        attended = x._replace(name=graph.writer.add(node))
        return graph.linear(attended, {scope + self.output: x.width}, self.bias)
