"""The feed-forward layer."""

from dataclasses import dataclass
from typing import Literal

from despina.models.graph import Graph, Values

#: As Transformers' configs name them.
Activation = Literal["silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu2"]
#: Classifiers' heads have two more.
AnyActivation = Activation | Literal["relu", "tanh"]


@dataclass(frozen=True)
class Mlp:
    """`down(activation(gate(x)) * up(x))`, or without a gate `down(activation(up(x)))`."""

    size: int
    activation: Activation
    gated: bool = True
    bias: bool = False
    name: str = "mlp"
    #: One name if there is no gate, or if the checkpoint has fused the two.
    inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    output: str = "down_proj"
    is_gate_last: bool = False

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        scope += f"{self.name}."
        width = (2 if self.gated else 1) * self.size // len(self.inputs)
        modules = {scope + name: width for name in self.inputs}
        inner = graph.linear(x, modules, self.bias, is_gated=self.gated and not self.is_gate_last)
        if self.gated:
            gate, up = graph.split(inner, [self.size, self.size])[:: -1 if self.is_gate_last else 1]
            inner = graph.op("Mul", activate(graph, gate, self.activation), up)
        else:
            inner = activate(graph, inner, self.activation)
        return graph.linear(inner, {scope + self.output: x.width}, self.bias)


@dataclass(frozen=True)
class Activate:
    activation: AnyActivation

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        return activate(graph, x, self.activation)


def activate(graph: Graph, x: Values, activation: AnyActivation) -> Values:
    if activation in ("silu", "swish"):
        return graph.op("Mul", x, graph.op("Sigmoid", x))
    if activation in ("relu", "tanh"):
        return graph.op(activation.title(), x)
    if activation == "relu2":
        return graph.op("Mul", x, graph.op("Relu", x))
    return graph.op("Gelu", x, approximate="none" if activation == "gelu" else "tanh")
