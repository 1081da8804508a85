"""Quantises an imported graph's weights when the user asks, onto ONNX Runtime's `MatMulNBits`."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from despina.convert.imported.files import external_tensors, replace_items
from despina.errors import SetupError
from despina.formats.manifest import GRAPH_FILE
from despina.models.quantization.rtn import Bits, Format, quantize
from despina.models.writer import MICROSOFT
from despina.runners.stock.signature import Array
from despina.runners.stored import all_graphs, attributes, read_tensor

_INT8_OPERATORS = {"MatMulInteger", "DynamicQuantizeMatMul", "DequantizeLinear", "QLinearMatMul"}
_PLAIN_GEMM = {"alpha": 1.0, "beta": 1.0, "transA": 0}
_BLOCK_SIZE = 32
_ROWS_AT_ONCE = 1024
#: ONNX Runtime's accuracy levels, which say in what type the activations are multiplied.
FLOAT_ACTIVATIONS, INT8_ACTIVATIONS = 1, 4


def quantization_of(model: ModelProto) -> str:
    nodes = [node for graph in all_graphs(model.graph) for node in graph.node]
    widths = Counter(attributes(n).get("bits", 4) for n in nodes if n.op_type == "MatMulNBits")
    if widths:
        return f"int{widths.most_common(1)[0][0]}"
    return "int8" if any(node.op_type in _INT8_OPERATORS for node in nodes) else "none"


def quantize_graph(
    model: ModelProto,
    path: Path,
    bits: Bits,
    num_logits: int,
    into: Path,
    accuracy_level: int = INT8_ACTIVATIONS,
) -> None:
    """Changes `model`, which was read from `path`, and saves it in the folder `into`."""
    quantizer = _Quantizer(model, path, bits, num_logits, accuracy_level)
    for graph in list(all_graphs(model.graph))[::-1]:
        replace_items(graph.node, [new for node in graph.node for new in quantizer.convert(node)])
    if not quantizer.added:
        raise SetupError(
            f"{path} has no matrix products with stored float weights, so --quantization has "
            "nothing to work on. Leave it out."
        )
    model.graph.initializer.extend(quantizer.added.values())
    if all(opset.domain != MICROSOFT for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    _drop_unused_weights(model)
    for tensor in external_tensors(model):
        values = read_tensor(path, tensor).reshape(tuple(tensor.dims))
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    onnx.save(model, into / GRAPH_FILE, save_as_external_data=True, location=f"{GRAPH_FILE}.data")


class _Quantizer:
    def __init__(
        self, model: ModelProto, path: Path, bits: Bits, num_logits: int, accuracy_level: int
    ) -> None:
        graphs = list(all_graphs(model.graph))
        self._path, self._bits, self._num_logits = path, bits, num_logits
        self._accuracy_level = accuracy_level
        self._weights = {
            tensor.name: tensor
            for graph in graphs
            for tensor in graph.initializer
            if len(tensor.dims) == 2
            and tensor.data_type in (TensorProto.FLOAT, TensorProto.FLOAT16)
        }
        # A head that is tied to the embedding reads it through a Transpose.
        self._transposed = {
            node.output[0]: node.input[0]
            for graph in graphs
            for node in graph.node
            if node.op_type == "Transpose" and attributes(node).get("perm", [1, 0]) == [1, 0]
        }
        self.added: dict[str, TensorProto] = {}

    def convert(self, node: NodeProto) -> list[NodeProto]:
        """The nodes that take this one's place: itself, unless it multiplies by stored weights."""
        rows = self._weight_rows(node)
        if rows is None:
            return [node]
        # The output head loses the most from 4 bits.
        form = Format(
            8 if len(rows) == self._num_logits else self._bits, _BLOCK_SIZE, rotated=False
        )
        biases = list(filter(None, node.input[2:]))
        product = f"{node.output[0]}/product" if biases else node.output[0]
        matmul = helper.make_node(
            "MatMulNBits",
            [node.input[0], *self._store(node.input[1], rows, form)],
            [product],
            node.name,
            domain=MICROSOFT,
            N=rows.shape[0],
            K=rows.shape[1],
            bits=form.bits,
            block_size=form.block_size,
            accuracy_level=self._accuracy_level,
        )
        return [matmul, *(helper.make_node("Add", [product, b], node.output) for b in biases)]

    def _weight_rows(self, node: NodeProto) -> Array | None:
        """One row for each of the product's columns."""
        if node.op_type not in ("MatMul", "Gemm"):
            return None
        options = attributes(node)
        tensor = self._weights.get(self._transposed.get(node.input[1], node.input[1]))
        if tensor is None or any(options.get(k, v) != v for k, v in _PLAIN_GEMM.items()):
            return None
        values = read_tensor(self._path, tensor).reshape(tuple(tensor.dims))
        is_by_rows = (node.input[1] in self._transposed) != bool(options.get("transB"))
        return values if is_by_rows else values.T

    def _store(self, name: str, rows: Array, form: Format) -> list[str]:
        """The names of the codes and the scales, which a merged graph's branches share."""
        names = [f"{name}/codes", f"{name}/scales"]
        if names[0] not in self.added:
            parts = [
                quantize(rows[start : start + _ROWS_AT_ONCE].astype(np.float32), form)
                for start in range(0, len(rows), _ROWS_AT_ONCE)
            ]
            codes = np.concatenate([part.codes for part in parts])
            scales = np.concatenate([part.scales for part in parts]).astype(rows.dtype)
            for key, values in zip(names, (codes, scales), strict=True):
                self.added[key] = numpy_helper.from_array(values, key)
        return names


def _drop_unused_weights(model: ModelProto) -> None:
    graphs = list(all_graphs(model.graph))
    used = {name for graph in graphs for node in graph.node for name in node.input}
    used.update(value.name for graph in graphs for value in (*graph.input, *graph.output))
    for graph in graphs:
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in used:
                del graph.initializer[index]
