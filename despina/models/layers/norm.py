"""Normalisation of each token's values."""

from dataclasses import dataclass

import numpy as np

from despina.models.graph import Graph, Values


@dataclass(frozen=True)
class RmsNorm:
    #: None for a norm that has no weight.
    name: str | None
    epsilon: float
    #: Added to the stored weight. Some families store it less one.
    offset: float = 0

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        weight = self.weight(graph, x.width, scope)
        return graph.op("SimplifiedLayerNormalization", x, weight, epsilon=self.epsilon)

    def weight(self, graph: Graph, width: int, scope: str) -> str:
        if self.name is None:
            return graph.constant(np.ones(width, np.float32))
        name = f"{scope}{self.name}.weight"
        return graph.writer.constant(name, graph.weights.whole(name, (width,)) + self.offset)


@dataclass(frozen=True)
class LayerNorm:
    name: str
    epsilon: float
    bias: bool = True

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        weight = graph.parameter(f"{scope}{self.name}.weight", x.width)
        bias = [graph.parameter(f"{scope}{self.name}.bias", x.width)] if self.bias else []
        return graph.op("LayerNormalization", x, weight, *bias, epsilon=self.epsilon)
