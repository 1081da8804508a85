"""Final layers that only read others' KV keep nothing, so they run only for the wanted rows."""

import onnx
from onnx import helper

from despina.kernels import schema
from despina.runners.paged.wiring import Node
from despina.runners.stored import attributes

#: int32 [sequences + 1]: `sequence_starts`, counted in wanted rows.
OUTPUT_STARTS = "output_starts"
_INPUTS_BY_TOKEN = (schema.POSITIONS, schema.ROPE_POSITIONS, schema.LAST_VISIBLE)


def skip_shared_layers(graph: onnx.GraphProto) -> None:
    """Rewrites a stored graph, which picks those rows only after its last attention."""
    stateful = [at for at, node in enumerate(graph.node) if schema.KV_POOL in node.input]
    keepers = [at for at in stateful if not _shares_kv(graph.node[at])]
    if keepers[-1:] == stateful[-1:]:
        return
    head, tail = graph.node[: keepers[-1] + 1], graph.node[keepers[-1] + 1 :]
    of_every_token = {*_INPUTS_BY_TOKEN, *(name for node in head for name in node.output if name)}
    gathers = {}
    for node in tail:
        if schema.OUTPUT_ROWS in node.input:
            node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output))
        for index, name in enumerate(node.input):
            if name == schema.SEQUENCE_STARTS:
                node.input[index] = OUTPUT_STARTS
            elif name in of_every_token:
                node.input[index] = rows = f"{name}.rows"
                gathers[name] = helper.make_node("Gather", [name, schema.OUTPUT_ROWS], [rows])
    graph.ClearField("node")
    graph.node.extend([*head, *gathers.values(), *tail])
    graph.input.append(helper.make_tensor_value_info(OUTPUT_STARTS, onnx.TensorProto.INT32, [None]))


def _shares_kv(node: Node) -> bool:
    """Cross-attention has a `kv_source` too, but its own sequences."""
    return schema.SEQUENCE_STARTS in node.input and "kv_source" in attributes(node)
