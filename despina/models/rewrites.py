"""Savings that reach across layers, made on the finished graph so that no layer need know them."""

from onnx import NodeProto, helper

from despina.kernels import schema
from despina.models.writer import MICROSOFT

_RMS_NORM = "SimplifiedLayerNormalization"


def fuse_residual_norms(nodes: list[NodeProto]) -> list[NodeProto]:
    """Makes one node of each sum of two computed tensors and the RMS norm that follows it."""
    computed = {name for node in nodes for name in node.output}
    fused: list[NodeProto] = []
    for node in nodes:
        if node.op_type == _RMS_NORM and fused and fused[-1].op_type == "Add":
            add, [total, weight] = fused[-1], node.input
            if add.output[0] == total and computed.issuperset(add.input):
                inputs, outputs = [*add.input, weight], [node.output[0], "", "", total]
                fused[-1] = helper.make_node(
                    f"Skip{_RMS_NORM}", inputs, outputs, node.name, domain=MICROSOFT
                )
                fused[-1].attribute.extend(node.attribute)
                continue
        fused.append(node)
    return fused


def compute_only_wanted_rows(nodes: list[NodeProto]) -> list[NodeProto]:
    """After the last node that keeps state, tokens whose outputs nobody wants need not go on."""
    end = 1 + max(index for index, node in enumerate(nodes) if schema.KV_POOL in node.input)
    of_every_token = {name for node in nodes[:end] for name in node.output if name}
    gathers = {}
    for node in nodes[end:]:
        for index, name in enumerate(node.input):
            if name in of_every_token:
                node.input[index] = wanted = f"{name}.wanted"
                gathers[name] = helper.make_node(
                    "Gather", [name, schema.OUTPUT_ROWS], [wanted], wanted
                )
    return [*nodes[:end], *gathers.values(), *nodes[end:]]
