"""Ways to join modules."""

from dataclasses import dataclass

from despina.models.graph import Graph, Module, Values


@dataclass(frozen=True)
class Sequential:
    modules: tuple[Module, ...]

    def __init__(self, *modules: Module) -> None:
        object.__setattr__(self, "modules", modules)

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        for module in self.modules:
            x = module.emit(graph, x, scope)
        return x


class Residual(Sequential):
    """Adds its modules' result to their input."""

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        return graph.op("Add", x, super().emit(graph, x, scope))


@dataclass(frozen=True)
class Scale:
    """Multiplies by a number, or by the checkpoint's one-value tensor of that name."""

    factor: float | str

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        if isinstance(self.factor, str):
            return graph.scale(x, graph.weights.whole(scope + self.factor, (1,)))
        return graph.scale(x, self.factor)


@dataclass(frozen=True)
class SoftCap:
    """Squeezes values smoothly into (-cap, cap)."""

    cap: float

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        return graph.scale(graph.op("Tanh", graph.scale(x, 1 / self.cap)), self.cap)
