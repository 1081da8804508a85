"""Reads the checkpoint out of a graph that PyTorch exported, as Optimum's are.

Embeddings, norms and biases keep their names. A linear module's matrix is transposed and loses its
name, but the node that multiplies by it is called like `/model/layers.3/mlp/up_proj/MatMul`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto

from despina.models.readers.tensors import Tensor
from despina.protocol.step import Floats
from despina.runners.stored import all_graphs, read_tensor

#: Merging two graphs into one adds the suffix.
_PARAMETER = re.compile(r"(?P<name>[\w.]+\.(weight|bias))(_merged_\d+)?")
_LINEAR = re.compile(r"/(?P<module>.+)/MatMul")
_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)


@dataclass(frozen=True)
class _Initializer:
    path: Path
    stored: TensorProto
    is_transposed: bool = False
    form = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored.dims)[:: -1 if self.is_transposed else 1]

    def chunks(self, rows: int) -> Iterator[Floats]:
        values = read_tensor(self.path, self.stored).reshape(self.stored.dims)
        values = values.T if self.is_transposed else values
        for start in range(0, len(values), rows):
            yield np.array(values[start : start + rows], np.float32, order="C")


def read_tensors(model: ModelProto, path: Path) -> dict[str, Tensor]:
    """Whatever can be named. Only running both graphs can tell whether that is all of it."""
    graphs = list(all_graphs(model.graph))
    constants = _constants(graphs)
    tensors: dict[str, Tensor] = {
        found["name"]: _Initializer(path, stored)
        for name, stored in constants.items()
        if (found := _PARAMETER.fullmatch(name))
    }
    for node in (node for graph in graphs for node in graph.node if node.op_type == "MatMul"):
        # A tied head reads the embedding through a Transpose, and so is rightly not found.
        if (found := _LINEAR.fullmatch(node.name)) and node.input[1] in constants:
            name = found["module"].replace("/", ".") + ".weight"
            tensors[name] = _Initializer(path, constants[node.input[1]], is_transposed=True)
    return tensors


def _constants(graphs: list[GraphProto]) -> dict[str, TensorProto]:
    """Equal tensors are stored once, and an `Identity` gives each its own name back."""
    constants = {
        tensor.name: tensor
        for graph in graphs
        for tensor in graph.initializer
        if tensor.data_type in _FLOAT_TYPES
    }
    for node in (node for graph in graphs for node in graph.node):
        if node.op_type == "Identity" and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
    return constants
