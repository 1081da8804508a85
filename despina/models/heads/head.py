"""What every draft head is made of. kernels/head_schema.py describes its graph."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from despina.formats.manifest import GRAPH_FILE, HEAD_FILE
from despina.kernels import head_schema, schema
from despina.models.graph import Graph, Module, Values
from despina.models.layers.containers import Sequential
from despina.models.quantization.blocks import Rows, as_floats
from despina.models.quantization.matrices import store_quantized
from despina.models.quantization.rtn import Format, quantize
from despina.models.readers.safetensors import StoredTensor
from despina.models.readers.tensors import Tensor
from despina.models.readers.weights import HEAD, Weights
from despina.models.rewrites import compute_only_wanted_rows, fuse_residual_norms
from despina.models.writer import GraphWriter
from despina.sources.files import damaged

_CHUNK_ROWS = 64
#: Tokenizers number their tokens about by frequency, so most text keeps to this share of them.
_COMMON_SHARE = 1 / 4


class Vocabulary(Protocol):
    def emit(self, graph: Graph, x: Values) -> dict[str, Values]:
        """The graph's logits and what goes with them, by their names."""


@dataclass(frozen=True)
class CommonAndRare:
    """The whole vocabulary in two matrices, of which the larger is read only when asked for."""

    size: int

    def emit(self, graph: Graph, x: Values) -> dict[str, Values]:
        num_chunks = max(1, int(self.size * _COMMON_SHARE) // _CHUNK_ROWS)
        num_common = min(self.size, num_chunks * _CHUNK_ROWS)
        chunks = graph.weights.rows(f"{HEAD}.weight", (self.size, x.width), _CHUNK_ROWS)
        outputs = {schema.LOGITS: rough_logits(graph, x, islice(chunks, num_chunks), num_common)}
        if num_rare := self.size - num_common:
            rare = graph.op("Gather", x, head_schema.RARE_ROWS)
            outputs[head_schema.RARE_LOGITS] = rough_logits(graph, rare, chunks, num_rare)
        return outputs


def rough_logits(graph: Graph, x: Values, rows: Iterator[Rows], count: int) -> Values:
    """In four bits: reading this matrix is most of a pass, and only its best row matters."""
    shape, form = (count, x.width), Format.choose(4, x.width)
    if graph.quantize:
        parts = (quantize(as_floats(chunk), form) for chunk in rows)
        node = store_quantized(graph.writer, parts, shape, form).multiply
    else:
        node = graph.table(lambda _: rows, shape).multiply
    return Values(graph.writer.add(node(x.name, graph.new_name(HEAD))), count)


def token_table(
    tensor: StoredTensor, count: int, vocab_size: int, first_ids: NDArray[np.int64] | int = 0
) -> NDArray[np.int64]:
    """Token ids, which are stored as their distances from `first_ids`."""
    if tensor.shape == (count,):
        token_ids: NDArray[np.int64] = tensor.read(("I64", "I32")).astype(np.int64) + first_ids
        if token_ids.min() >= 0 and token_ids.max() < vocab_size:
            return token_ids
    raise damaged(tensor.path, f"{tensor.name} does not list {count:,} tokens of the vocabulary")


@dataclass(frozen=True)
class TokenEmbedding:
    """Puts the target's embedding of the token in the place of its input."""

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        return Values(head_schema.EMBEDDINGS, x.width)


class Beside(Sequential):
    """Gives each of its modules the same input, and lays their results side by side."""

    def emit(self, graph: Graph, x: Values, scope: str) -> Values:
        parts = [module.emit(graph, x, scope) for module in self.modules]
        return graph.op("Concat", *parts, axis=1)._replace(width=sum(each.width for each in parts))


@dataclass(frozen=True)
class DraftHead:
    #: Of its own rows, and of one of the target's.
    width: int
    target_width: int
    vocab_size: int
    #: Starts from the row of the position before.
    body: Module
    vocabulary: Vocabulary
    #: Makes one of its own rows of the target's.
    from_target: Module = Sequential()  # noqa: RUF009 - It is frozen.
    #: Each of these two starts from the body's result.
    to_row: Module = Sequential()  # noqa: RUF009
    to_logits: Module = Sequential()  # noqa: RUF009
    #: As under `head_schema.TARGET_LAYERS_KEY`.
    target_layers: str = ""
    has_media: bool = False

    def write(
        self, tensors: Mapping[str, Tensor], origin: str, quantized: bool, folder: Path
    ) -> None:
        data_file = f"{HEAD_FILE}.data"
        with TemporaryDirectory(dir=folder) as scratch:
            with (
                Weights(tensors, origin) as weights,
                GraphWriter(Path(scratch), data_file) as writer,
            ):
                self._emit(Graph(weights, writer, quantized))
            Path(scratch, data_file).rename(folder / data_file)
            Path(scratch, GRAPH_FILE).rename(folder / HEAD_FILE)

    def _emit(self, graph: Graph) -> None:
        graph.has_media, writer = self.has_media, graph.writer
        num_layers = 3 if self.target_layers == head_schema.SPREAD else 0
        num_layers = num_layers or len(self.target_layers.split()) or 1
        target_rows = Values(head_schema.TARGET_ROWS, num_layers * self.target_width)
        x = self.from_target.emit(graph, target_rows, "")
        x = self.body.emit(graph, graph.op("Concat", x, head_schema.OWN_ROWS, axis=0), "")
        outputs = {schema.HIDDEN_STATES: self.to_row.emit(graph, x, "")}
        outputs |= self.vocabulary.emit(graph, self.to_logits.emit(graph, x, ""))
        graph.weights.check_all_used()
        for name, values in outputs.items():
            writer.op("Identity", [values.name], name)
        writer.nodes = compute_only_wanted_rows(fuse_residual_norms(writer.nodes))
        read = {name for node in writer.nodes for name in node.input}
        inputs = head_schema.graph_inputs(self.width, target_rows.width, self.width)
        writer.save(
            "draft_head",
            [each for each in inputs if each.name in read],
            [
                helper.make_tensor_value_info(
                    name,
                    TensorProto.INT64 if name == head_schema.TOKEN_IDS else TensorProto.FLOAT,
                    [None, values.width],
                )
                for name, values in outputs.items()
            ],
            {
                head_schema.TARGET_LAYERS_KEY: self.target_layers,
                head_schema.VOCAB_SIZE_KEY: str(self.vocab_size),
            },
        )
