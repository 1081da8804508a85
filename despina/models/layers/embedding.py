"""What is added to a token's embedding: its position's, or an input for each layer."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from despina.kernels import schema
from despina.models.graph import Graph, Values
from despina.models.layers.mlp import Activation, activate
from despina.models.layers.norm import RmsNorm
from despina.models.quantization.matrices import store_matrix
from despina.protocol.step import Floats

_LAYER_INPUT = "per_layer_input.{}"


@dataclass(frozen=True)
class LearnedPositions:
    name: str
    count: int
    #: The row for position 0.
    first: int = 0
    #: The input that chooses each token's row.
    index: str = schema.POSITIONS

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        name, shape = scope + self.name, (self.count, x.width)
        read_rows = partial(graph.weights.chunks, f"{name}.weight", shape)
        table = store_matrix(graph.writer, read_rows, shape, quantized=False)
        rows = Values(self.index, 1)
        if self.first:
            rows = graph.op("Add", rows, graph.constant(np.array(self.first)))
        return graph.op("Add", x, table.look_up(rows.name, name))


@dataclass(frozen=True)
class PerLayerEmbeddings:
    """Makes the input of every layer's `PerLayerInput`, and passes the embeddings on unchanged."""

    vocab_size: int
    num_layers: int
    size: int
    norm: RmsNorm
    #: The token that is looked up in a medium's place.
    pad_token_id: int = 0

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        width = self.num_layers * self.size
        projected = graph.linear(x, {f"{scope}per_layer_model_projection": width})
        projected = graph.reshape(graph.scale(projected, x.width**-0.5), self.size)
        looked_up = graph.scale(self._look_up(graph, scope), self.size**0.5)
        both = graph.op("Add", self.norm.emit(graph, projected, scope), looked_up)
        inputs = graph.reshape(graph.scale(both, 0.5**0.5), width)
        names = map(_LAYER_INPUT.format, range(self.num_layers))
        graph.writer.op("Split", [inputs.name], *names, axis=-1, num_outputs=self.num_layers)
        return x

    def _look_up(self, graph: Graph, scope: str) -> Values:
        """A row for each token and layer. If we round them, each is rounded by itself."""
        name = f"{scope}embed_tokens_per_layer"
        shape = (self.vocab_size, self.num_layers * self.size)

        def read_rows(at_once: int) -> Iterator[Floats]:
            for chunk in graph.weights.chunks(f"{name}.weight", shape, at_once):
                yield chunk.reshape(-1, self.size)

        ids = graph.reshape(Values(schema.INPUT_IDS, 1), 1)
        if graph.has_media:
            sizes = graph.op("Shape", Values(schema.EMBEDS_TOKENS, 1))
            pads = graph.op("Expand", Values(graph.constant(np.array(self.pad_token_id)), 1), sizes)
            ids = graph.op("ScatterND", ids, schema.EMBEDS_TOKENS, pads)
        if graph.quantize and (form := graph.weights.form([f"{name}.weight"])):
            kept = graph.table(partial(graph.weights.rows, f"{name}.weight", shape), shape, form)
            return graph.reshape(Values(kept.look_up(ids.name, name), shape[1]), self.size)
        table = graph.table(read_rows, (self.vocab_size * self.num_layers, self.size))
        ids = graph.op("Mul", ids, graph.constant(np.array(self.num_layers)))
        ids = graph.op("Add", ids, graph.constant(np.arange(self.num_layers)))
        ids = graph.op("Reshape", ids, graph.constant(np.array([-1])))
        return Values(table.look_up(ids.name, name), self.size)


@dataclass(frozen=True)
class PerLayerInput:
    """One layer's own embedding of the token, gated by the hidden state."""

    index: int
    size: int
    activation: Activation

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        gate = graph.linear(x, {f"{scope}per_layer_input_gate": self.size})
        gate = activate(graph, gate, self.activation)
        gated = graph.op("Mul", gate, _LAYER_INPUT.format(self.index))
        return graph.linear(gated, {f"{scope}per_layer_projection": x.width})
