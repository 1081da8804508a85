"""Ways to join modules."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial, reduce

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


class Sum(Sequential):
    """Gives each of its modules the same input, and adds their results."""

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        results = [module.emit(graph, x, scope) for module in self.modules]
        return reduce(partial(graph.op, "Add"), results)


@dataclass(frozen=True)
class Scoped:
    """A module whose weights' names have a further prefix."""

    prefix: str
    module: Module

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        return self.module.emit(graph, x, scope + self.prefix)


def numbered(name: str, layers: Iterable[Module]) -> Sequential:
    """Layers in turn, whose weights are under `name.0.`, `name.1.` and so on."""
    return Sequential(*(Scoped(f"{name}.{index}.", layer) for index, layer in enumerate(layers)))


@dataclass(frozen=True)
class Linear:
    name: str
    width: int
    bias: bool = False

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        return graph.linear(x, {scope + self.name: self.width}, self.bias)


@dataclass(frozen=True)
class Scale:
    """Multiplies by a number, or by the checkpoint's tensor of that name with `size` values."""

    factor: float | str
    size: int = 1

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        if isinstance(self.factor, str):
            return graph.scale(x, graph.weights.whole(scope + self.factor, (self.size,)))
        return graph.scale(x, self.factor)


@dataclass(frozen=True)
class SoftCap:
    """Squeezes values smoothly into (-cap, cap)."""

    cap: float

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        return graph.scale(graph.op("Tanh", graph.scale(x, 1 / self.cap)), self.cap)
