"""Adds a `LowRankUpdate` after each projection that some LoRA adapter changes.

kernels/src/low_rank.h draws the layout of the factors.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from despina.errors import quoted
from despina.kernels import schema
from despina.protocol.step import Floats
from despina.runners.paged.peft import Adapter, Factors
from despina.runners.paged.wiring import Node, Wiring, narrowed_tensors
from despina.runners.stored import attributes

#: int32 [tokens]: the index of each token's adapter, or `NO_ADAPTER`.
ADAPTER_IDS = "adapter_ids"
NO_ADAPTER = -1
_ROW_ADAPTER_IDS = "adapter_ids.wanted"
_ALIGNMENT = 16


def attach_adapters(
    graph: onnx.GraphProto, folders: Mapping[str, str], model_id: str, *, isa: int, threads: int
) -> dict[str, Floats]:
    """Rewrites `graph`. Returns what each run must now be fed too, besides `ADAPTER_IDS`."""
    wiring = Wiring(graph)
    projections = [node for node in graph.node if schema.projection_modules(node)]
    shapes = {
        module: (_depth(node, wiring), width)
        for node in projections
        for module, width in schema.projection_modules(node).items()
    }
    adapters = [
        _read_fitting(Adapter(name, Path(folder)), model_id, shapes)
        for name, folder in folders.items()
    ]
    narrowed = narrowed_tensors(graph)
    feeds: dict[str, Floats] = {}
    for node in projections:
        modules = {module: shapes[module] for module in schema.projection_modules(node)}
        joined = [_join(adapter, modules) for adapter in adapters]
        if any(each.up.size for each in joined):
            choices = _ROW_ADAPTER_IDS if node.output[0] in narrowed else ADAPTER_IDS
            feeds |= _add_update(
                graph,
                node,
                _plain_input(node, wiring),
                choices,
                joined,
                isa=isa,
                threads=threads,
            )
    graph.input.append(
        helper.make_tensor_value_info(ADAPTER_IDS, onnx.TensorProto.INT32, ["tokens"])
    )
    graph.node.append(
        helper.make_node("Gather", [ADAPTER_IDS, schema.OUTPUT_ROWS], [_ROW_ADAPTER_IDS])
    )
    return feeds


def _read_fitting(
    adapter: Adapter, model_id: str, shapes: Mapping[str, tuple[int, int]]
) -> dict[str, Factors]:
    if not shapes:
        raise adapter.refusal(
            "cannot be applied to an imported ONNX graph. Serve the model's checkpoint instead."
        )
    factors = {}
    for name, (down, up) in adapter.read(model_id).items():
        # A GPT-2 checkpoint may or may not have this prefix; PEFT always writes it.
        module = schema.unwrapped_name(name)
        module = module if module in shapes else module.removeprefix("transformer.")
        if module not in shapes:
            raise adapter.refusal(
                f"changes {quoted(name)}, which this model lacks or cannot adapt. Experts, routers "
                "and Qwen3-Next's fused inputs take no adapter. Serve the model that it was "
                "trained on, or merge it into that model."
            )
        if (shape := (len(down), up.shape[1])) != shapes[module]:
            raise adapter.refusal(
                f"expects {quoted(name)} to have the shape {shape}, but in this model it has "
                f"{shapes[module]}. Serve the model that it was trained on."
            )
        factors[module] = Factors(down, up)
    return factors


def _depth(projection: Node, wiring: Wiring) -> int:
    return int(attributes(projection).get("K") or wiring.constants[projection.input[1]].dims[0])


def _plain_input(projection: Node, wiring: Wiring) -> str:
    """As it was before it was rotated, or its columns were put in the weights' order."""
    name = str(projection.input[0])
    if rotation := wiring.maker(name, schema.HADAMARD):
        name = rotation.input[0]
        if len(rotation.input) > 1 and (signed := wiring.maker(name, "Mul")):
            name = signed.input[0]
    gather = wiring.maker(name, "Gather")
    return gather.input[0] if gather and attributes(gather).get("axis") == 1 else name


def _join(adapter: Mapping[str, Factors], modules: Mapping[str, tuple[int, int]]) -> Factors:
    """One padded pair of factors for modules that a single matmul computes side by side."""
    depths, widths = zip(*modules.values(), strict=True)
    rank = sum(len(adapter[module].up) for module in modules if module in adapter)
    rank, width = (size + -size % _ALIGNMENT for size in (rank, sum(widths)))
    joined = Factors(np.zeros((depths[0], rank), np.float32), np.zeros((rank, width), np.float32))
    row = column = 0
    for module, width in zip(modules, widths, strict=True):
        if module in adapter:
            down, up = adapter[module]
            joined.down[:, row : row + len(up)] = down
            joined.up[row : row + len(up), column : column + width] = up
            row += len(up)
        column += width
    return joined


def _add_update(
    graph: onnx.GraphProto,
    projection: Node,
    source: str,
    choices: str,
    adapters: Sequence[Factors],
    **target: int,
) -> dict[str, Floats]:
    output = projection.output[0]
    base, factors, ranks = (f"{output}.{part}" for part in ("base", "factors", "ranks"))
    projection.output[0] = base
    inputs = [base, source, choices, factors, ranks]
    node = helper.make_node("LowRankUpdate", inputs, [output], domain=schema.DOMAIN)
    node.attribute.extend(helper.make_attribute(*item) for item in target.items())
    graph.node.append(node)
    sizes = [len(each.up) for each in adapters]
    graph.initializer.append(helper.make_tensor(ranks, onnx.TensorProto.INT64, [len(sizes)], sizes))
    graph.input.append(helper.make_tensor_value_info(factors, onnx.TensorProto.FLOAT, [None]))
    return {factors: np.concatenate([factor.ravel() for each in adapters for factor in each])}
