"""Counts the parameters of a stored graph, whatever form its weights have."""

import math
from typing import Any

import onnx

from despina.kernels import schema
from despina.runners.stored import attributes

_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
_BYTES = (onnx.TensorProto.UINT8, onnx.TensorProto.INT8)


def count_parameters(graph: onnx.GraphProto) -> int:
    tensors = {each.name: each for each in graph.initializer}
    counts = {name: math.prod(t.dims) for name, t in tensors.items() if t.data_type in _FLOATS}
    for node in graph.node:
        keys = attributes(node)
        if node.op_type == schema.EXPERTS:
            num_matrices = 2 + schema.Activation(keys["activation"].decode()).has_gate
            size = num_matrices * keys["num_experts"] * keys["width"] * keys["inner_width"]
            codes, *others = node.input[5:]
        elif "N" in keys and "K" in keys:
            size, (codes, *others) = keys["N"] * keys["K"], node.input[1:]
        elif node.op_type == "GatherBlockQuantized":
            codes, _, *others = node.input
            per_item = 8 // keys.get("bits", 4) if tensors[codes].data_type in _BYTES else 1
            size = math.prod(tensors[codes].dims) * per_item
        else:
            continue
        counts |= {codes: size} | dict.fromkeys(others, 0)
    # A tied head is a second view of the embeddings.
    return sum({_place(tensors[name]): n for name, n in counts.items() if name in tensors}.values())


def _place(tensor: onnx.TensorProto) -> Any:
    return tuple((entry.key, entry.value) for entry in tensor.external_data) or tensor.name
