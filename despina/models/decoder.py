"""A whole decoder-only model: embeddings, layers and a head."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from onnx import NodeProto

from despina.formats.manifest import CONTEXT_LENGTH_KEY
from despina.kernels import cross_schema, schema
from despina.models.graph import Graph, Module, Values
from despina.models.heads.head import DraftHead
from despina.models.layers.containers import Sequential
from despina.models.progress import ResumableProgress
from despina.models.quantization.matrices import Matrix
from despina.models.readers.weights import HEAD, Naming
from despina.models.rewrites import compute_only_wanted_rows, fuse_residual_norms


@dataclass(frozen=True)
class Decoder:
    vocab_size: int
    hidden_size: int
    context_length: int
    layers: tuple[Module, ...]
    final_norm: Module
    ties_embeddings: bool
    after_embedding: Module = Sequential()  # noqa: RUF009 - It is frozen.
    #: Comes after media have taken their tokens' places.
    before_layers: Module = Sequential()  # noqa: RUF009
    after_head: Module = Sequential()  # noqa: RUF009
    #: The most that `--max-model-len` may ask for, where that is more than `context_length`.
    long_context_length: int | None = None
    #: Of the rows from a tower, or 0 without one. Their first `hidden_size` values stand in for a
    #: token's embedding, the next are added to the first layer's output, and so on.
    inset_width: int = 0
    #: What the family's checkpoints may have after their last layer.
    draft_head: DraftHead | None = None

    naming: Naming = Naming()  # noqa: RUF009
    #: These follow the naming's prefix.
    embedding_name: str = "embed_tokens"
    layers_name: str = "layers"

    def write(self, graph: Graph, progress: ResumableProgress) -> None:
        scope = self.naming.prefix
        embedding, head = self._vocabulary_tables(graph)
        x = Values(embedding.look_up(schema.INPUT_IDS, "embeddings"), self.hidden_size)
        x = self.after_embedding.emit(graph, x, scope)
        graph.has_media = bool(self.inset_width)
        x, *after_layers = self._with_insets(graph, x) if graph.has_media else [x]
        x = self.before_layers.emit(graph, x, scope)
        num_done, x = progress.resume(x)
        for index, layer in enumerate(self.layers[num_done:], num_done):
            x = layer.emit(graph, x, f"{scope}{self.layers_name}.{index}.")
            if index < len(after_layers):
                x = graph.op("Add", x, after_layers[index])
            progress.end_layer(index, x)
        x = self.final_norm.emit(graph, x, scope)
        logits = Values(graph.writer.add(head.multiply(x.name, HEAD)), self.vocab_size)
        self._save(graph, x, self.after_head.emit(graph, logits, scope))

    def _with_insets(self, graph: Graph, x: Values) -> list[Values]:
        """The embeddings, and then what each early layer adds, which is zero for text."""
        rows, count = Values(schema.EMBEDS_ROWS, self.inset_width), self.inset_width // x.width
        parts, bases = [rows], [x]
        if count > 1:
            parts = graph.split(rows, [x.width] * count)
            bases += [graph.op("ConstantOfShape", graph.op("Shape", x))] * (count - 1)
        return [
            graph.op("ScatterND", base, schema.EMBEDS_TOKENS, part)
            for base, part in zip(bases, parts, strict=True)
        ]

    def _vocabulary_tables(self, graph: Graph) -> tuple[Matrix, Matrix]:
        """The embedding and the head: one stored matrix if they are tied."""
        weights, shape = graph.weights, (self.vocab_size, self.hidden_size)
        names = [f"{self.naming.prefix}{self.embedding_name}.weight", f"{HEAD}.weight"]
        if self.ties_embeddings:
            names = [name for name in names if name in weights] or names[:1]
            # As in Transformers, a stored head that differs wins over what the config says.
            chunks = zip(*(weights.chunks(name, shape) for name in names), strict=True)
            if len(names) == 2 and all(np.array_equal(*pair) for pair in chunks):
                del names[1]
        tables = [
            graph.table(partial(weights.rows, name, shape), shape, weights.form([name]))
            for name in names
        ]
        return tables[0], tables[-1]

    def _save(self, graph: Graph, hidden: Values, logits: Values) -> None:
        graph.weights.check_all_used()
        writer = graph.writer
        _rename(writer.nodes, {hidden.name: schema.HIDDEN_STATES, logits.name: schema.LOGITS})
        writer.nodes = compute_only_wanted_rows(fuse_residual_norms(writer.nodes))
        read = {name for node in writer.nodes for name in node.input}
        optional = [*schema.media_inputs(self.inset_width), *schema.state_inputs()]
        optional += cross_schema.graph_inputs(self.hidden_size)
        writer.save(
            "decoder",
            [*schema.graph_inputs(), *(each for each in optional if each.name in read)],
            schema.graph_outputs(self.vocab_size, hidden.width),
            {CONTEXT_LENGTH_KEY: str(self.context_length)},
        )


def _rename(nodes: list[NodeProto], new_names: dict[str, str]) -> None:
    for node in nodes:
        for names in (node.input, node.output):
            names[:] = [new_names.get(name, name) for name in names]
