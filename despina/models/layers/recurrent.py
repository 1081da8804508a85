"""Layers that keep a state of a fixed size in place of a KV cache."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from despina.kernels import schema
from despina.models.config import InvalidConfig
from despina.models.graph import Graph, Values

_MAX_TAPS, _MAX_HEAD_SIZE = 16, 1024


@dataclass(frozen=True)
class Convolution:
    """Of each channel with itself, over the last few tokens."""

    name: str
    taps: int
    bias: bool = False

    def __post_init__(self) -> None:
        if self.taps > _MAX_TAPS:
            raise InvalidConfig(f"a convolution may span at most {_MAX_TAPS} tokens")

    def apply(
        self,
        graph: Graph,
        x: Values,
        scope: str,
        channels: int,
        first_column: int = 0,
        gated: bool = False,
    ) -> Values:
        name = scope + self.name
        weight = graph.weights.whole(f"{name}.weight", (channels, 1, self.taps))
        node = schema.short_conv(
            x.name,
            name,
            weight=graph.constant(weight[:, 0].T),
            bias=graph.parameter(f"{name}.bias", channels) if self.bias else "",
            channels=channels,
            taps=self.taps,
            first_column=first_column,
            gated=gated,
        )
        return Values(graph.writer.add(node), channels)


@dataclass(frozen=True)
class ShortConv:
    """`out_proj(c * conv(b * x))`, where `in_proj` gives b, c and x."""

    convolution: Convolution

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        scope, bias = f"{scope}conv.", self.convolution.bias
        projected = graph.linear(x, {f"{scope}in_proj": 3 * x.width}, bias)
        mixed = self.convolution.apply(graph, projected, scope, x.width, gated=True)
        return graph.linear(mixed, {f"{scope}out_proj": x.width}, bias)


@dataclass(frozen=True)
class _Scan:
    shape: schema.ScanShape
    convolution: Convolution
    epsilon: float

    def __post_init__(self) -> None:
        if self.shape.num_heads % self.shape.num_key_heads:
            raise InvalidConfig("a recurrent layer's key heads, or groups, must divide its heads")
        if not 0 < max(self.shape.key_size, self.shape.value_size) <= _MAX_HEAD_SIZE:
            raise InvalidConfig(f"a recurrent layer's heads may be at most {_MAX_HEAD_SIZE} wide")

    def _decay(self, graph: Graph, scope: str) -> dict[str, str]:
        rate = np.exp(graph.weights.whole(f"{scope}A_log", (self.shape.num_heads,)))
        bias = graph.parameter(f"{scope}dt_bias", self.shape.num_heads)
        return {"decay_rate": graph.constant(rate), "step_bias": bias}


@dataclass(frozen=True)
class GatedDeltaNet(_Scan):
    #: Whether the checkpoint has fused its projections in two, each ordered by key head.
    is_by_key_head: bool = False

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        scope, shape = f"{scope}linear_attn.", self.shape
        projected = self._project(graph, x, f"{scope}in_proj_")
        norm = graph.weights.whole(f"{scope}norm.weight", (shape.value_size,))
        node = schema.gated_delta_scan(
            projected.name,
            self.convolution.apply(graph, projected, scope, shape.conv_channels).name,
            f"{scope}scanned",
            shape,
            **self._decay(graph, scope),
            norm=graph.constant(np.tile(norm, shape.num_heads)),
            epsilon=self.epsilon,
        )
        scanned = Values(graph.writer.add(node), shape.value_width)
        return graph.linear(scanned, {f"{scope}out_proj": x.width})

    def _project(self, graph: Graph, x: Values, prefix: str) -> Values:
        """Rows of [q | k | v | z | b | a]."""
        keys, values, heads = self.shape.key_width, self.shape.value_width, self.shape.num_heads
        if not self.is_by_key_head:
            widths = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
            return graph.linear(x, {prefix + name: width for name, width in widths.items()})
        qkvz, ba = self._regrouped(keys, keys, values, values), self._regrouped(heads, heads)
        return graph.reordered_linear(x, {f"{prefix}qkvz": qkvz, f"{prefix}ba": ba})

    def _regrouped(self, *widths: int) -> NDArray[np.intp]:
        """Where the parts are, in a row that has each key head's share of them in turn."""
        by_head = np.arange(sum(widths)).reshape(self.shape.num_key_heads, -1)
        parts = np.hsplit(by_head, np.cumsum(widths[:-1]) // len(by_head))
        return np.concatenate([part.ravel() for part in parts])


@dataclass(frozen=True)
class Mamba2(_Scan):
    name: str
    bias: bool = False
    step_limits: tuple[float, float] = (0, math.inf)

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        scope, shape = f"{scope}{self.name}.", self.shape
        inner, channels = shape.value_width, shape.conv_channels
        width = inner + channels + shape.num_heads
        projected = graph.linear(x, {f"{scope}in_proj": width}, self.bias)
        node = schema.mamba2_scan(
            projected.name,
            self.convolution.apply(graph, projected, scope, channels, first_column=inner).name,
            f"{scope}scanned",
            shape,
            **self._decay(graph, scope),
            norm=graph.parameter(f"{scope}norm.weight", inner),
            skip=graph.parameter(f"{scope}D", shape.num_heads),
            epsilon=self.epsilon,
            step_limits=self.step_limits,
        )
        scanned = Values(graph.writer.add(node), inner)
        return graph.linear(scanned, {f"{scope}out_proj": x.width}, self.bias)
