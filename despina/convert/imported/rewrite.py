"""Rewrites a GroupQueryAttention graph as a packed one, keeping its weights and other nodes.

The packed tokens enter the old nodes as a batch of sequences of one token each, [tokens, 1, ...].
A graph keeps the rows of a batch apart, so tokens meet only in the attention that we replace.
"""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from despina.convert.imported.files import replace_items
from despina.kernels import schema
from despina.runners.stock.signature import Role, Signature
from despina.runners.stored import all_graphs, attributes

_ATTENTION = "GroupQueryAttention"
_MATMULS = ("MatMul", "MatMulNBits")
_PREFIX = "despina/"
#: The first in which Unsqueeze takes its axes as an input.
_MIN_OPSET = 13

_ATTENTION_INPUTS = (
    *("query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length"),
    *("cos_cache", "sin_cache"),
)
_UNDERSTOOD_ATTRIBUTES = (
    *("num_heads", "kv_num_heads", "scale", "local_window_size", "softcap"),
    *("do_rotary", "rotary_interleaved"),
)
#: Values with which these attributes do nothing.
_NEUTRAL_ATTRIBUTES = {"smooth_softmax": (-1, 0), "qk_output": (0,), "causal": (1,)}


class NotRewritable(Exception):
    """The message completes "... runs on the stock runner, because"."""


def has_group_query_attention(model: ModelProto) -> bool:
    return any(node.op_type == _ATTENTION for node in model.graph.node)


def rewrite(original: ModelProto, signature: Signature) -> ModelProto:
    _require_plain(original, signature)
    model = copy.deepcopy(original)
    graph = model.graph
    nodes = _replace_attention(graph.node, signature)
    hidden_size = _select_output_rows(nodes, graph, signature)
    nodes = _adapt_edges(nodes, graph, signature, hidden_size)

    replace_items(graph.input, schema.graph_inputs())
    replace_items(graph.output, schema.graph_outputs(signature.num_logits, hidden_size))
    _keep_needed(nodes, graph)
    del graph.value_info[:]
    model.opset_import.append(schema.opset())
    return model


def _require_plain(model: ModelProto, signature: Signature) -> None:
    if dtypes := {past.dtype for past in signature.past} - {"float32"}:
        raise NotRewritable(f"its attention works in {dtypes.pop()}, not float32")
    if any(not opset.domain and opset.version < _MIN_OPSET for opset in model.opset_import):
        raise NotRewritable(f"its ONNX opset is older than {_MIN_OPSET}")
    if len(list(all_graphs(model.graph))) > 1:
        raise NotRewritable("it has branches, such as rotary tables that change with the length")


def _replace_attention(nodes: Iterable[NodeProto], signature: Signature) -> list[NodeProto]:
    head_sizes = {past.input: past.head_size for past in signature.past}
    gathered_tables: set[str] = set()
    result = []
    for node in nodes:
        if node.op_type != _ATTENTION:
            result.append(node)
            continue
        inputs, options = _understand(node)
        if inputs["past_key"] not in head_sizes:
            raise NotRewritable(f"the past of {node.name!r} is not one of the graph's inputs")
        tables = [inputs["cos_cache"], inputs["sin_cache"]] if options.get("do_rotary") else []
        for table in sorted(set(tables) - gathered_tables):
            result.append(_node("Gather", [table, schema.POSITIONS], _PREFIX + table))
        gathered_tables.update(tables)
        query, key, value = inputs["query"], inputs["key"], inputs["value"]
        attention = schema.paged_attention(
            (query, key, value) if key else query,
            node.output[0],
            num_heads=options["num_heads"],
            num_kv_heads=options["kv_num_heads"],
            head_size=head_sizes[inputs["past_key"]],
            scale=options.get("scale") or None,
            rotary=(_PREFIX + tables[0], _PREFIX + tables[1]) if tables else None,
            rotary_interleaved=bool(options.get("rotary_interleaved")),
            window=max(0, options.get("local_window_size", 0)),
            softcap=options.get("softcap"),
        )
        result.append(attention)
    return result


def _understand(node: NodeProto) -> tuple[dict[str, str], dict[str, Any]]:
    """An attention node's inputs and attributes by name, if we know what all of them mean."""
    if extra := [name for name in node.input[len(_ATTENTION_INPUTS) :] if name]:
        raise NotRewritable(f"{node.name!r} has the input {extra[0]!r}, which is not understood")
    options = attributes(node)
    for name, value in options.items():
        if name not in _UNDERSTOOD_ATTRIBUTES and value not in _NEUTRAL_ATTRIBUTES.get(name, ()):
            raise NotRewritable(f"{node.name!r} sets {name}, which is not understood")
    given = dict(zip(_ATTENTION_INPUTS, node.input, strict=False))
    return dict.fromkeys(_ATTENTION_INPUTS, "") | given, options


def _select_output_rows(nodes: list[NodeProto], graph: GraphProto, signature: Signature) -> int:
    """Lets only the wanted rows into the output head, and returns their width."""
    producers = {output: node for node in nodes for output in node.output}
    head = producers.get(signature.logits.name)
    # A bias, a soft cap, a cast or a slice may follow the head.
    while head is not None and head.op_type not in _MATMULS and head.input:
        head = producers.get(head.input[0])
    if head is None or head.op_type not in _MATMULS:
        raise NotRewritable("its logits do not come from a matrix product")
    widths = {tensor.name: tensor.dims[0] for tensor in graph.initializer if tensor.dims}
    width: int | None = attributes(head).get("K") or widths.get(head.input[1])
    if width is None:
        raise NotRewritable("the weights of its output head are computed, not stored")
    rows = _node("Gather", [head.input[0], schema.OUTPUT_ROWS], _PREFIX + schema.HIDDEN_STATES)
    nodes.insert(nodes.index(head), rows)
    head.input[0] = rows.output[0]
    return width


def _adapt_edges(
    nodes: list[NodeProto], graph: GraphProto, signature: Signature, hidden_size: int
) -> list[NodeProto]:
    """Joins the old nodes to the packed graph's inputs and outputs, whose names they give up."""

    def constant(name: str, values: ArrayLike) -> str:
        tensor = numpy_helper.from_array(np.asarray(values), _PREFIX + name)
        graph.initializer.append(tensor)
        return tensor.name

    packed: dict[Role, str] = {"input_ids": schema.INPUT_IDS, "position_ids": schema.POSITIONS}
    sources = {t.name: packed[role] for role, t in signature.inputs.items() if role in packed}
    new_names = {old: _PREFIX + new for old, new in sources.items()}
    new_names[signature.logits.name] = _PREFIX + schema.LOGITS
    if signature.hidden_states:
        new_names[signature.hidden_states.name] = f"{_PREFIX}all_{schema.HIDDEN_STATES}"
    if to_keep := signature.inputs.get("num_logits_to_keep"):
        new_names[to_keep.name] = constant("one", np.ones((1,) * len(to_keep.shape), to_keep.dtype))
    for node in nodes:
        node.input[:] = [new_names.get(name, name) for name in node.input]
        node.output[:] = [new_names.get(name, name) for name in node.output]

    axis = constant("token_axis", [1])
    widths = {schema.LOGITS: signature.num_logits, schema.HIDDEN_STATES: hidden_size}
    return [
        *(_node("Unsqueeze", [name, axis], _PREFIX + name) for name in sources.values()),
        *nodes,
        *(
            _node("Reshape", [_PREFIX + name, constant(f"{name}_shape", [-1, width])], name)
            for name, width in widths.items()
        ),
    ]


def _keep_needed(nodes: list[NodeProto], graph: GraphProto) -> None:
    """Makes the graph of the nodes that its outputs need, which drops the work on the mask."""
    needed = {output.name for output in graph.output}
    kept = []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            kept.append(node)
            needed.update(filter(None, node.input))
    available = {value.name for value in graph.input} | {t.name for t in graph.initializer}
    if missing := needed - available - {output for node in kept for output in node.output}:
        raise NotRewritable(f"it uses {min(missing)!r} outside its attention nodes")
    replace_items(graph.node, reversed(kept))


def _node(op_type: str, inputs: list[str], output: str) -> NodeProto:
    return helper.make_node(op_type, inputs, [output], name=f"{output}/{op_type}")
