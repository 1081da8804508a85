"""Causal self-attention over the paged KV cache."""

from dataclasses import dataclass

import numpy as np

from despina.kernels import schema
from despina.models.config import InvalidConfig, Unsupported
from despina.models.graph import Graph, Values
from despina.models.layers.norm import RmsNorm
from despina.models.layers.rope import Rope

MAX_HEAD_SIZE = 512


@dataclass(frozen=True)
class Temperature:
    """Sharpens attention far into the context, by `1 + beta * log(1 + position // period)`."""

    beta: float
    period: int
    context_length: int

    def factors(self, graph: Graph) -> str:
        """One for each token, [tokens, 1]. From a table, so that none can vary with the batch."""
        return graph.once(self, lambda: self._look_up(graph))

    def _look_up(self, graph: Graph) -> str:
        periods = np.arange(-(-self.context_length // self.period))[:, None]
        factors = graph.constant((1 + self.beta * np.log1p(periods)).astype(np.float32))
        index = graph.op("Div", Values(schema.POSITIONS, 1), graph.constant(np.array(self.period)))
        return graph.op("Gather", Values(factors, 1), index).name


@dataclass(frozen=True)
class Attention:
    num_heads: int
    num_kv_heads: int
    head_size: int
    rope: Rope | None = None
    window: int | None = None
    #: Multiplies the scores. None is 1 / sqrt(head_size).
    scale: float | None = None
    temperature: Temperature | None = None

    name: str = "self_attn"
    #: One name if the checkpoint has fused the three. With two, the keys are the values as well.
    inputs: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    output: str = "o_proj"
    #: None is the width of its input.
    output_width: int | None = None
    input_bias: bool = False
    output_bias: bool = False
    #: For queries, keys and values, in that order, as far as there are any. Each is of one head.
    head_norms: tuple[RmsNorm, ...] = ()
    #: For queries and keys. Each is of all the heads together.
    whole_norms: tuple[RmsNorm, RmsNorm] | None = None
    #: Each query head is followed by as many values again, whose sigmoid gates its output.
    gated: bool = False
    #: A projection with one value for each head, whose sigmoid gates that head's output.
    head_gate: str | None = None
    #: Whether each head has a learned score that takes a share of its softmax.
    has_sinks: bool = False
    #: The scope of an earlier layer whose keys and values this one reads. It then has only queries.
    kv_source: str | None = None
    #: Whether an image's tokens see each other.
    sees_ahead: bool = False

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise InvalidConfig("num_key_value_heads must divide num_attention_heads")
        if self.head_size % 2 or not 0 < self.head_size <= MAX_HEAD_SIZE:
            raise Unsupported("head_dim", self.head_size)

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        scope += f"{self.name}."
        qkv, gate = self._project(graph, x, scope)
        norms = [norm.weight(graph, self.head_size, scope) for norm in self.head_norms]
        query_norm, key_norm, value_norm = [*norms, "", "", ""][:3]
        node = schema.paged_attention(
            qkv,
            f"{scope}attended",
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads,
            head_size=self.head_size,
            scale=self.scale,
            rotary=self.rope.angles(graph) if self.rope else None,
            window=self.window,
            head_norms=(query_norm, key_norm, value_norm),
            qk_norm_epsilon=self.head_norms[0].epsilon if norms else 0,
            sinks=graph.parameter(f"{scope}sinks", self.num_heads) if self.has_sinks else "",
            kv_source=self.kv_source and f"{self.kv_source}{self.name}.attended",
            last_visible=schema.LAST_VISIBLE if self.sees_ahead and graph.has_media else "",
        )
        attended = Values(graph.writer.add(node), self.num_heads * self.head_size)
        if gate:
            attended = graph.op("Mul", attended, graph.op("Sigmoid", gate))
        if self.head_gate:
            gates = graph.op("Sigmoid", graph.linear(x, {scope + self.head_gate: self.num_heads}))
            heads = graph.op(
                "Mul", graph.reshape(attended, self.head_size), graph.reshape(gates, 1)
            )
            attended = graph.reshape(heads, attended.width)
        return graph.linear(
            attended, {scope + self.output: self.output_width or x.width}, self.output_bias
        )

    def _project(
        self, graph: Graph, x: Values, scope: str
    ) -> tuple[str | tuple[str, str, str], Values | None]:
        """The operator's queries, keys and values, in one tensor where nothing parts them."""
        query_width = (2 if self.gated else 1) * self.num_heads * self.head_size
        kv_width = self.num_kv_heads * self.head_size
        widths = [query_width] if self.kv_source else [query_width, kv_width, kv_width]
        stored_widths = widths if len(self.inputs) > 1 else [sum(widths)]
        modules = dict(zip((scope + name for name in self.inputs), stored_widths, strict=False))
        qkv = graph.linear(x, modules, self.input_bias)
        if qkv.width == sum(widths) and not (self.gated or self.whole_norms or self.temperature):
            return qkv.name, None

        parts = graph.split(qkv, widths if qkv.width == sum(widths) else widths[:2])
        queries, keys, values, gate = parts[0], parts[1], parts[-1], None
        if self.gated:
            heads = graph.reshape(queries, self.num_heads, 2 * self.head_size)
            halves = graph.split(heads, [self.head_size, self.head_size])
            queries, gate = (graph.reshape(half, query_width // 2) for half in halves)
        if self.whole_norms:
            queries = self.whole_norms[0].emit(graph, queries, scope)
            keys = self.whole_norms[1].emit(graph, keys, scope)
        if self.temperature:
            queries = graph.op("Mul", queries, self.temperature.factors(graph))
        return (queries.name, keys.name, values.name), gate
