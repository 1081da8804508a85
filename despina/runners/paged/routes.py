"""Adds an output with the experts that each token was sent to."""

import re
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from despina.kernels import schema
from despina.runners.paged.wiring import narrowed_tensors
from despina.runners.stored import attributes

#: [rows, layers, choices], with zeros for a layer that has no experts, as in vLLM.
ROUTED_EXPERTS = "routed_experts"
_LAYER = re.compile(r"\.layers\.(\d+)\.")


def expose_routes(graph: onnx.GraphProto) -> int:
    """Rewrites `graph`. Returns the bytes of one row of the output, or 0 if it has no experts."""
    mixtures = {_layer(node): node for node in graph.node if node.op_type == schema.EXPERTS}
    if not mixtures:
        return 0
    first = next(iter(mixtures.values()))
    num_layers, narrowed = 1 + max(map(_layer, graph.node)), narrowed_tensors(graph)
    [router] = (node for node in graph.node if first.input[2] in node.output)
    top_k, dtype = (
        attributes(router)["top_k"],
        np.min_scalar_type(attributes(first)["num_experts"] - 1),
    )

    def add(op_type: str, inputs: list[str], **options: Any) -> str:
        output = f"{ROUTED_EXPERTS}.{len(graph.node)}"
        graph.node.append(helper.make_node(op_type, inputs, [output], **options))
        return output

    ids = {layer: node.input[2] for layer, node in mixtures.items()}
    wanted = {
        layer: name if name in narrowed else add("Gather", [name, schema.OUTPUT_ROWS])
        for layer, name in ids.items()
    }
    zeros = add("Sub", [wanted[min(wanted)]] * 2)
    joined = add("Concat", [wanted.get(layer, zeros) for layer in range(num_layers)], axis=1)
    shape = numpy_helper.from_array(np.array([-1, num_layers, top_k]), f"{ROUTED_EXPERTS}.shape")
    graph.initializer.append(shape)
    element_type = helper.np_dtype_to_tensor_dtype(dtype)
    add("Cast", [add("Reshape", [joined, shape.name])], to=element_type)
    graph.node[-1].output[0] = ROUTED_EXPERTS
    graph.output.append(
        helper.make_tensor_value_info(ROUTED_EXPERTS, element_type, ["rows", num_layers, top_k])
    )
    return int(num_layers * top_k * dtype.itemsize)


def _layer(node: onnx.NodeProto) -> int:
    found = _LAYER.search(node.output[0])
    return int(found[1]) if found else -1
