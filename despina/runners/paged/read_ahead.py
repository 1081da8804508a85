"""Runs a mixture that is larger than memory: Linux caches its experts, and evicts the idle ones."""

import logging

import onnx

from despina.errors import SetupError, in_units
from despina.kernels import schema
from despina.machine import PROGRAMS_BYTES, available_memory, memory_limit
from despina.runners.stored import attributes, evictable_bytes, weight_sizes

_log = logging.getLogger(__name__)


def plan_read_ahead(graph: onnx.GraphProto, is_copied: bool) -> bool:
    """Whether the experts must come from disk. If so, their nodes ask for the chosen ones at once.

    `is_copied` says that the weights will not be run from their file.
    """
    sizes, limit = weight_sizes(graph), memory_limit()
    memory = limit if is_copied else min(limit, available_memory())
    missing = sum(sizes.values()) + PROGRAMS_BYTES - memory
    if missing <= 0 or not evictable_bytes(graph):
        return False
    if is_copied:
        raise SetupError(
            "--tensor-parallel-size copies the weights into memory, and the limit here is "
            f"{in_units(missing)} too low for that. Leave it out."
        )
    mixtures = [node for node in graph.node if node.op_type == schema.EXPERTS]
    for node in mixtures:
        node.attribute.append(onnx.helper.make_attribute("reads_ahead", 1))
    [routing] = (attributes(node) for node in graph.node if mixtures[0].input[2] in node.output)
    by_token = max(1, missing * routing["top_k"] // routing["num_experts"])
    _log.warning(
        "The experts lack %s of memory, so they are read from disk as they are chosen. Expect "
        "about %s of reading for each token of a reply (%.1f tokens a second at 1 GB/s), and up "
        "to %s for each step of a prompt.",
        in_units(missing),
        in_units(by_token),
        1e9 / by_token,
        in_units(sum(sizes[name] for node in mixtures for name in node.input[5:7])),
    )
    return True
