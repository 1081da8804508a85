"""How long a sequence an imported graph can be trusted with."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from onnx import ModelProto, TensorProto

from despina.convert.imported.hints import Hints, section
from despina.runners.stock.signature import Signature
from despina.runners.stored import all_graphs, read_tensor

logger = logging.getLogger(__name__)

_FALLBACK_LENGTH = 2048
#: Graphs also branch on lengths of 0 and 1, to tell a prompt from a single token.
_SHORTEST_SWITCH = 8
_COMPARISONS = {"Greater": 0, "LessOrEqual": 0, "GreaterOrEqual": -1, "Less": -1}


def context_length(
    title: str, hints: Hints, signature: Signature, switches: Iterable[int] = ()
) -> int:
    """`switches` are those found in the graph, if its file is at hand."""
    if hints.context_length is None:
        logger.warning(
            "%s comes with no context length, so %d tokens are assumed. To change that, put a "
            "config.json with max_position_embeddings beside it or beside its tokenizer.",
            title,
            _FALLBACK_LENGTH,
        )
    length = hints.context_length or _FALLBACK_LENGTH
    switches = [*_switches_in_config(hints), *switches]
    # Without a past, each run rotates every key afresh.
    if signature.past and (switch := min(switches, default=length)) < length:
        logger.warning(
            "%s changes its rope after %d tokens, which would spoil the keys that are cached. So "
            "its context ends there. Serve the model's checkpoint for a longer one.",
            title,
            switch,
        )
        return switch
    return length


def _switches_in_config(hints: Hints) -> Iterator[int]:
    config = hints.config | section(hints.config, "text_config")
    rope = section(config, "rope_scaling") or section(config, "rope_parameters")
    length = (rope | config).get("original_max_position_embeddings")
    if "long_factor" in rope and isinstance(length, int):
        yield length


def switches_in_graph(model: ModelProto, path: Path) -> Iterator[int]:
    """The lengths past which it takes another branch."""
    graphs = list(all_graphs(model.graph))
    nodes = [node for graph in graphs for node in graph.node]
    constants = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in nodes if n.op_type == "Constant"}
    conditions = {node.input[0] for node in nodes if node.op_type in ("If", "Where")}
    for node in nodes:
        if node.op_type in _COMPARISONS and node.output[0] in conditions:
            bound = constants.get(node.input[1])
            if (
                bound
                and bound.data_type in (TensorProto.INT32, TensorProto.INT64)
                and bound.dims[:] in ([], [1])
            ):
                length = int(read_tensor(path, bound)[0]) + _COMPARISONS[node.op_type]
                yield from [length] if length >= _SHORTEST_SWITCH else []
