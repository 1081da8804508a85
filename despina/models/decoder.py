"""A whole decoder-only model: embeddings, layers and a head."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from onnx import NodeProto

from despina.formats.manifest import CONTEXT_LENGTH_KEY
from despina.kernels import cross_schema, schema
from despina.models.graph import Graph, Module, Values
from despina.models.layers.containers import Sequential
from despina.models.progress import Progress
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
    after_head: Module = Sequential()  # noqa: RUF009
    #: The most that `--max-model-len` may ask for, where that is more than `context_length`.
    long_context_length: int | None = None
    #: Whether rows from another source, such as an image's, may stand in for tokens' embeddings.
    takes_prompt_embeds: bool = False

    naming: Naming = Naming()  # noqa: RUF009
    #: These follow the naming's prefix.
    embedding_name: str = "embed_tokens"
    layers_name: str = "layers"

    def write(self, graph: Graph, progress: Progress) -> None:
        scope = self.naming.prefix
        embedding, head = self._vocabulary_tables(graph)
        x = Values(embedding.look_up(schema.INPUT_IDS, "embeddings"), self.hidden_size)
        x = self.after_embedding.emit(graph, x, scope)
        if self.takes_prompt_embeds:
            x = graph.op("ScatterND", x, schema.EMBEDS_TOKENS, schema.EMBEDS_ROWS)
        num_done, x = progress.resume(x)
        for index, layer in enumerate(self.layers[num_done:], num_done):
            x = layer.emit(graph, x, f"{scope}{self.layers_name}.{index}.")
            progress.end_layer(index, x)
        x = self.final_norm.emit(graph, x, scope)
        logits = Values(graph.writer.add(head.multiply(x.name, HEAD)), self.vocab_size)
        self._save(graph, x, self.after_head.emit(graph, logits, scope))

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
        optional = [*schema.prompt_embeds_inputs(self.hidden_size), *schema.state_inputs()]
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
