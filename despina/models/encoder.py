"""A whole model that gives a vector for each token of a text, and the head that may follow it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from onnx import TensorProto, helper

from despina.formats.embedding import HEAD_INPUT, HEAD_OUTPUT, Pooling
from despina.kernels import encoder_schema, schema
from despina.models.decoder import Decoder
from despina.models.graph import Graph, Module, Values
from despina.models.layers.containers import Linear, Scoped, Sequential, numbered
from despina.models.layers.labels import TokenLogits
from despina.models.readers.tensors import Tensor
from despina.models.readers.weights import HEAD, Naming, Weights
from despina.models.rewrites import fuse_residual_norms
from despina.models.writer import GraphWriter

#: What comes after the tokens' vectors in one task or another, and buffers of old checkpoints.
_NOT_THE_BODY = re.compile(
    r"(pooler|cls|(pre_)?classifier|score|qa_outputs|(lm_)?head|decoder|vocab_\w+)\.|"
    r"\d+_Dense\.|embeddings\.(position|token_type)_ids$"
)


@dataclass(frozen=True)
class Encoder:
    vocab_size: int
    hidden_size: int
    context_length: int
    naming: Naming
    #: This, and the modules' names, follow the naming's prefix.
    embedding_name: str
    body: Module

    #: How Transformers classifies with it: pooling, these modules, and a linear one of this name.
    classifier_pooling: Pooling = "CLS"
    before_classifier: Module = Sequential()  # noqa: RUF009 - It is frozen.
    classifier_name: str = "classifier"
    #: The model that it is, less the head, if its tokens see only those before them.
    decoder: Decoder | None = None

    @classmethod
    def of_decoder(cls, decoder: Decoder) -> Self:
        layers = numbered(decoder.layers_name, decoder.layers)
        return cls(
            decoder.vocab_size,
            decoder.hidden_size,
            decoder.context_length,
            decoder.naming,
            decoder.embedding_name,
            Sequential(decoder.after_embedding, decoder.before_layers, layers, decoder.final_norm),
            classifier_pooling="LAST",
            classifier_name="score",
            decoder=decoder,
        )

    def classifier(self, num_labels: int) -> Module:
        last = Linear(self.classifier_name, num_labels, bias=True)
        return Scoped(self.naming.prefix, Sequential(self.before_classifier, last))

    def token_logits(self, token_ids: tuple[int, ...]) -> Module:
        """A decoder's own logits, for these tokens alone."""
        assert self.decoder
        tied = [self.naming.prefix + self.embedding_name] * self.decoder.ties_embeddings
        logits = TokenLogits((HEAD, *tied), self.vocab_size, token_ids)
        return Sequential(logits, Scoped(self.naming.prefix, self.decoder.after_head))

    def write(
        self, stored: Mapping[str, Tensor], origin: str, quantize: bool, folder: Path
    ) -> None:
        """Writes model.onnx and its external data into `folder`. `origin` names the model."""
        scope, shape = self.naming.prefix, (self.vocab_size, self.hidden_size)
        tensors = {
            name: tensor
            for name, tensor in self.naming.text_model(stored).items()
            if not _NOT_THE_BODY.match(name.removeprefix(scope))
        }
        with Weights(tensors, origin) as weights, GraphWriter(folder) as writer:
            # With one scale for each row, a few of MiniLM's vectors fall under a cosine of 0.999.
            graph = Graph(weights, writer, quantize, fine=self.decoder is None)
            name = f"{scope}{self.embedding_name}.weight"
            table = graph.table(partial(weights.rows, name, shape), shape, weights.form([name]))
            tokens = table.look_up(schema.INPUT_IDS, "embeddings")
            hidden = self.body.emit(graph, Values(tokens, self.hidden_size), scope)
            weights.check_all_used()
            writer.op("Identity", [hidden.name], schema.HIDDEN_STATES)
            writer.nodes = fuse_residual_norms(writer.nodes)
            read = {name for node in writer.nodes for name in node.input}
            inputs = [each for each in encoder_schema.graph_inputs() if each.name in read]
            writer.save("encoder", inputs, [encoder_schema.graph_output(hidden.width)])


def write_head(
    head: Module, width: int, tensors: Mapping[str, Tensor], origin: str, folder: Path
) -> int:
    """Writes the float32 graph that a pooled vector goes through. Returns its result's width."""
    folder.mkdir()
    with Weights(tensors, origin) as weights, GraphWriter(folder) as writer:
        result = head.emit(Graph(weights, writer, quantize=False), Values(HEAD_INPUT, width), "")
        writer.op("Identity", [result.name], HEAD_OUTPUT)
        pooled = helper.make_tensor_value_info(HEAD_INPUT, TensorProto.FLOAT, [1, width])
        output = helper.make_tensor_value_info(HEAD_OUTPUT, TensorProto.FLOAT, [1, result.width])
        writer.save("head", [pooled], [output])
    return result.width
