"""A mixture of experts: a router chooses a few small MLPs for each token."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, is_dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from despina.kernels import schema
from despina.models.config import InvalidConfig, Unsupported
from despina.models.graph import Graph, Module, Values
from despina.models.layers.containers import Sequential
from despina.models.layers.mlp import Activation, Mlp
from despina.models.quantization.blocks import Rows, as_floats, in_chunks, join
from despina.models.quantization.calibration import tokens_of_experts
from despina.models.quantization.gptq import Samples
from despina.models.quantization.matrices import store_matrix
from despina.models.readers.weights import Weights
from despina.protocol.step import Floats

_MAX_EXPERTS, _MAX_TOP_K = 4096, 64
#: The operator's activations, by the config's name and whether there is a gate.
_ACTIVATIONS = {
    ("silu", True): "silu_gate",
    ("swish", True): "silu_gate",
    ("gelu_new", True): "gelu_tanh_gate",
    ("gelu_pytorch_tanh", True): "gelu_tanh_gate",
    ("relu2", False): "relu_squared",
}


def expert_activation(name: Activation, gated: bool = True) -> schema.Activation:
    if (name, gated) not in _ACTIVATIONS:
        raise Unsupported("hidden_act", name)
    return schema.Activation(_ACTIVATIONS[name, gated])


@dataclass(frozen=True)
class Router:
    """It stays in float32, since a small error here can change which experts run."""

    routing: schema.Routing
    name: str = "gate"
    bias: bool = False
    #: A tensor that is added to the scores for choosing, but not for weighing.
    choice_bias: str | None = None
    #: Multiplies the shares: a number, or a tensor with one for each expert.
    gain: float | str = 1
    before: Module = Sequential()  # noqa: RUF009 - It is frozen.

    def __post_init__(self) -> None:
        routing = self.routing
        if routing.num_experts > _MAX_EXPERTS:
            raise Unsupported("num_experts", routing.num_experts)
        if routing.top_k > _MAX_TOP_K:
            raise Unsupported("num_experts_per_tok", routing.top_k)
        group_size, left_over = divmod(routing.num_experts, routing.num_groups)
        if (
            left_over
            or routing.top_groups > routing.num_groups
            or 1 == group_size < routing.num_groups
        ):
            raise InvalidConfig("n_group must divide the experts, and be at least topk_group")
        if routing.top_k > routing.top_groups * group_size:
            raise InvalidConfig("num_experts_per_tok is more than the experts to choose from")

    def route(self, graph: Graph, x: Values, scope: str) -> tuple[str, str]:
        """Each token's shares, and the ids of its experts."""
        x, name, count = (
            self.before.emit(graph, x, scope),
            scope + self.name,
            self.routing.num_experts,
        )
        weight, shape = f"{name}.weight", (count, x.width)
        graph.writer.view(weight, graph.writer.store(graph.weights.chunks(weight, shape)), shape)
        if isinstance(self.gain, str):
            gains = graph.parameter(scope + self.gain, count)
        else:
            gains = graph.constant(np.full(count, self.gain, np.float32)) if self.gain != 1 else ""
        shares, ids = f"{name}.shares", f"{name}.ids"
        node = schema.router(
            x.name,
            shares,
            ids,
            self.routing,
            weight=weight,
            bias=graph.parameter(f"{name}.bias", count) if self.bias else "",
            choice_bias=graph.parameter(scope + self.choice_bias, count)
            if self.choice_bias
            else "",
            gains=gains,
        )
        graph.writer.add(node)
        return shares, ids


#: Computes the calibration text's rows, and the shares and ids of each one's experts.
_Routed = Callable[[], list[NDArray[Any]]]


class _Projection(NamedTuple):
    """Where the checkpoint has one of the experts' two matrices."""

    scope: str
    fused: str
    parts: tuple[str, ...]
    columns: int
    depth: int
    #: Of the stored columns.
    order: NDArray[np.intp] | slice


@dataclass(frozen=True)
class Moe:
    """A checkpoint has either tensors for each expert, or two that hold them all."""

    router: Router
    size: int
    activation: schema.Activation
    name: str | None = "mlp"
    #: Of each expert's own tensors.
    inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    output: str = "down_proj"
    #: gpt-oss has biases, and alternates its gates and ups.
    is_gpt_oss: bool = False
    #: What the experts are given, where that is not the router's input.
    before: Module = Sequential()  # noqa: RUF009 - It is frozen.

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        scope += f"{self.name}." if self.name else ""
        shares, ids = self.router.route(graph, x, scope)
        x, scope = self.before.emit(graph, x, scope), f"{scope}experts"
        up, down = self._up(scope, x.width), self._down(scope, x.width)
        up_samples = down_samples = None
        if graph.calibration:
            routed = partial(graph.calibration.values, x.name, shares, ids)
            up_samples = self._up_samples(routed, up)
            down_samples = self._down_samples(routed, up, graph.weights)
        node = schema.experts(
            x.name,
            shares,
            ids,
            scope,
            up=self._store(graph, up, up_samples, self.activation.has_gate),
            down=self._store(graph, down, down_samples, is_gated=False),
            num_experts=self._count,
            width=x.width,
            inner_width=self.size,
            activation=self.activation,
        )
        return x._replace(name=graph.writer.add(node))

    def num_weights(self, width: int) -> int:
        return self._count * self.size * width * (2 + self.activation.has_gate)

    @property
    def _count(self) -> int:
        return self.router.routing.num_experts

    def _up(self, scope: str, width: int) -> _Projection:
        name, columns = (
            ("gate_up_proj", 2 * self.size) if self.activation.has_gate else ("up_proj", self.size)
        )
        order = np.arange(columns).reshape(-1, 2).T.ravel() if self.is_gpt_oss else slice(None)
        return _Projection(scope, name, self.inputs, columns, width, order)

    def _down(self, scope: str, width: int) -> _Projection:
        return _Projection(scope, "down_proj", (self.output,), width, self.size, slice(None))

    def _up_samples(self, routed: _Routed, up: _Projection) -> Iterator[Samples]:
        rows, shares, ids = routed()
        for tokens, importance in tokens_of_experts(shares, ids, self._count):
            yield Samples(rows[tokens] * importance, up.columns)

    def _down_samples(
        self, routed: _Routed, up: _Projection, weights: Weights
    ) -> Iterator[Samples]:
        """These never leave the operator, so its first half is repeated here."""
        rows, shares, ids = routed()
        biases = self._read_bias(weights, up) if self.is_gpt_oss else np.zeros(self._count, "f")
        choices = tokens_of_experts(shares, ids, self._count)
        for matrix, bias, (tokens, importance) in zip(
            self._read_each(weights, up), biases, choices, strict=True
        ):
            inner = _activate(rows[tokens] @ as_floats(matrix[up.order]).T + bias, self.activation)
            yield Samples(inner * importance, up.depth)

    def _store(
        self,
        graph: Graph,
        projection: _Projection,
        samples: Iterable[Samples] | None,
        is_gated: bool,
    ) -> schema.ExpertMatrices:
        name, columns = f"{projection.scope}.{projection.fused}", projection.columns

        def read_rows(at_once: int) -> Iterator[Rows]:
            for matrix in self._read_each(graph.weights, projection):
                yield from in_chunks(matrix[projection.order], at_once)

        shape = (self._count * columns, projection.depth)
        names = self._names(graph.weights, projection)
        form = graph.weights.form(name for of_expert in names for name in of_expert)
        matrix = store_matrix(
            graph.writer,
            read_rows,
            shape,
            graph.quantize,
            samples,
            form,
            num_experts=self._count,
            is_gated=is_gated,
        )
        if not self.is_gpt_oss:
            return matrix.of_experts(name)
        return matrix.of_experts(name, graph.constant(self._read_bias(graph.weights, projection)))

    def _read_bias(self, weights: Weights, projection: _Projection) -> Floats:
        name = f"{projection.scope}.{projection.fused}_bias"
        return weights.whole(name, (self._count, projection.columns))[:, projection.order]

    def _names(self, weights: Weights, projection: _Projection) -> list[list[str]]:
        """Of the tensors that make each expert's matrix, or of the one that holds them all."""
        scope, fused, parts, *_ = projection
        if f"{scope}.{fused}" in weights or self.is_gpt_oss:
            return [[f"{scope}.{fused}"]]
        return [[f"{scope}.{one}.{part}.weight" for part in parts] for one in range(self._count)]

    def _read_each(self, weights: Weights, projection: _Projection) -> Iterator[Rows]:
        columns, depth = projection.columns, projection.depth
        for names in self._names(weights, projection):
            if names[0].endswith(projection.fused):
                yield from (
                    one[0] for one in weights.rows(names[0], (self._count, columns, depth), 1)
                )
            else:
                shape = (columns // len(names), depth)
                parts = [next(weights.rows(name, shape, columns)) for name in names]
                yield join(parts, weights.form(names))


def find_mixtures(part: object) -> Iterator[Moe]:
    """In a model, or any part of one."""
    if isinstance(part, Moe):
        yield part
    elif is_dataclass(part) or isinstance(part, tuple):
        for inner in part if isinstance(part, tuple) else vars(part).values():
            yield from find_mixtures(inner)


def _activate(rows: Floats, activation: schema.Activation) -> Floats:
    if not activation.has_gate:
        return np.asarray(rows.clip(min=0) ** 2, np.float32)
    gate, up = np.split(rows, 2, axis=1)
    argument = gate
    if activation.kind == "gelu_tanh_gate":
        argument = math.sqrt(8 / math.pi) * (gate + 0.044715 * gate * gate * gate)
    elif activation.kind == "clamped_silu_gate":
        gate, up = gate.clip(max=activation.limit), up.clip(-activation.limit, activation.limit) + 1
        argument = activation.alpha * gate
    sigmoid = (1 + np.tanh(argument / 2)) / 2
    return np.asarray(gate * sigmoid * up, np.float32)


@dataclass(frozen=True)
class GatedSharedExpert:
    """An MLP that every token passes, weighed by a sigmoid: a router with one expert."""

    mlp: Mlp
    gate: str

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        router = Router(schema.Routing(1, 1, "sigmoid", renormalize=False), self.gate)
        share, _ = router.route(graph, x, scope)
        return graph.op("Mul", self.mlp.emit(graph, x, scope), share)
