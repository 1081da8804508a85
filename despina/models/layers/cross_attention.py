"""Attention from a decoder's tokens to the rows that an encoder gave."""

from dataclasses import dataclass

import numpy as np

from despina.kernels import cross_schema
from despina.kernels.cross_schema import SOURCE_ROWS, SourceShape
from despina.models.graph import Graph, Values


@dataclass(frozen=True)
class CrossAttention:
    """It shares the pages of its layer's `self_attn`, whose heads must have the same shape."""

    num_heads: int
    source: SourceShape
    name: str = "encoder_attn"

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        own, beside, width = f"{scope}{self.name}.", f"{scope}self_attn.attended", x.width
        modules = {f"{own}k_proj": width, f"{own}v_proj": width}
        both = graph.linear(Values(SOURCE_ROWS, self.source.width), modules, bias=True)
        keys, values = (part.name for part in graph.split(both, [width, width]))
        qkv = graph.constant(np.empty((0, width), np.float32)), keys, values
        node = cross_schema.write_source(
            qkv, f"{own}written", self.source, num_heads=self.num_heads, beside=beside
        )
        # The runtime cannot see that one node reads the other's pages, so it is given a reason.
        queries = graph.linear(x, {f"{own}q_proj": width}, bias=True)
        queries = graph.op("Concat", queries, graph.writer.add(node), axis=0)
        node = cross_schema.read_source(
            queries.name, f"{own}attended", self.source, num_heads=self.num_heads, beside=beside
        )
        attended = Values(graph.writer.add(node), width)
        return graph.linear(attended, {f"{own}out_proj": width}, bias=True)
