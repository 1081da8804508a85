"""Swaps a stored graph's matmuls and experts for the operators that run them, and packs weights.

Weights that are stored in panels are read where they are. The others are packed into one array.
A `PackedMatMul` also takes over the nodes around its matmul:

    norm and residual sum -> Hadamard -> matmul -> bias -> GELU, or activation(gate) * up
                                                -> or else a constant factor
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from despina.kernels import library, schema
from despina.kernels.panels import PANEL, WeightFormat
from despina.runners.paged.packed_cache import load_packed
from despina.runners.paged.packing import Matrix, PanelLayout
from despina.runners.paged.wiring import Node, Wiring, drop_unused_constants
from despina.runners.stored import attributes, read_tensor

_WEIGHTS = "packed_weights"
_GATHER = "PackedGather"

#: A rotated row has no outliers left, so this many of its values can share a scale. That pays only
#: with a dot product of bytes. Other x86 builds need the precision for keeping pairs within int16.
_MAX_GROUP_SIZE = 128


@dataclass
class _Product:
    """One matmul of a node: `PackedMatrix` in kernels/src/matmul.h."""

    depth: int
    #: Of the output, which with a gate is half as wide as the matrix.
    columns: int
    #: None for float32 experts, which are read where they are stored.
    matrix: Matrix | None = None
    rotate: bool = False
    activation: schema.Activation = field(default_factory=schema.Activation)
    factor: float = 1.0
    #: Known once it is packed.
    layout: PanelLayout | None = None
    #: The tensor that has its panels.
    weights: str = _WEIGHTS

    def attributes(self, isa: int) -> dict[str, Any]:
        described = {
            "depth": self.depth,
            "columns": self.columns,
            "activation.kind": schema.ACTIVATIONS.index(self.activation.kind),
            "activation.alpha": self.activation.alpha,
            "activation.limit": self.activation.limit,
        }
        if not (self.matrix and (layout := self.layout)):
            return described
        form, group_size = layout.applied_to(self.matrix.form), layout.unjoined_block_size
        if self.rotate:  # Panels do not record the blocks that a column's one scale stands for.
            group_size = min(group_size, schema.HADAMARD_SIZE)
        is_smooth = self.rotate and layout.block_size > group_size
        if is_smooth and library.INSTRUCTION_SETS[isa] in library.BYTE_DOT_SETS:
            group_size = _MAX_GROUP_SIZE
        elif form.has_steps:
            group_size = form.span
        elif self.matrix.is_in_panels and form.bits == 8:
            group_size = math.gcd(group_size, _MAX_GROUP_SIZE)
        placing = {"offset": layout.offset, "group_size": group_size, "rotate": int(self.rotate)}
        return described | form.kernel_attributes() | placing | {"unit": form.unit * self.factor}


@dataclass
class _Swap:
    """A node to be made, and the stored nodes that it replaces."""

    replaced: list[Node]
    op_type: str
    #: A product stands for the tensor that has its panels.
    inputs: Sequence[str | _Product]
    outputs: Sequence[str]
    attributes: dict[str, Any]
    products: dict[str, _Product] = field(default_factory=dict)
    #: Nodes that go with it.
    followers: Sequence[Node] = ()

    def node(self, isa: int, threads: int) -> Node:
        described: dict[str, Any] = self.attributes | {"isa": isa, "threads": threads}
        for name, product in self.products.items():
            described |= {f"{name}.{key}": value for key, value in product.attributes(isa).items()}
        name = f"{self.outputs[0]}.packed"
        inputs = [each if isinstance(each, str) else each.weights for each in self.inputs]
        return helper.make_node(
            self.op_type, inputs, self.outputs, name, domain=schema.DOMAIN, **described
        )


def fuse_matmuls(
    graph: onnx.GraphProto,
    path: Path,
    *,
    isa: int,
    threads: int,
    cache_bytes: int = 0,
    in_one_array: bool = False,
) -> dict[str, NDArray[np.uint8]]:
    """Rewrites `graph`, which was read from `path`. Returns what each run must now be fed too.

    `cache_bytes` is the limit of the packed weights' cache on disk. `in_one_array` copies stored
    panels there too, for a caller that will move them.
    """
    wiring = Wiring(graph)
    swaps = [swap for node in graph.node if (swap := _plan_swap(node, wiring, path))]
    if not swaps:
        return {}
    unplaced = []
    for swap in swaps:
        _absorb_factor(swap, wiring, path)
        is_copied = in_one_array and swap.op_type != _GATHER
        for product in swap.products.values():
            if (matrix := product.matrix) and matrix.is_in_panels and not is_copied:
                product.layout, product.weights = (
                    PanelLayout.of(matrix.form, 0),
                    matrix.tensors[0].name,
                )
            elif matrix:
                unplaced.append(product)
    feeds = _pack(unplaced, threads, cache_bytes)
    replaced = {node.output[0] for swap in swaps for node in swap.replaced}
    nodes = [node for node in graph.node if node.output[0] not in replaced]
    nodes += [node for swap in swaps for node in (swap.node(isa, threads), *swap.followers)]
    graph.ClearField("node")
    graph.node.extend(nodes)  # ONNX Runtime puts them in order.
    graph.input.extend(
        helper.make_tensor_value_info(name, onnx.TensorProto.UINT8, ["bytes"]) for name in feeds
    )
    drop_unused_constants(graph)
    return feeds


def _pack(
    products: Sequence[_Product], threads: int, cache_bytes: int
) -> dict[str, NDArray[np.uint8]]:
    """Lays the matrices out in one array, and sets each product's layout."""
    matrices = [
        replace(each.matrix, is_gated=each.activation.has_gate) for each in products if each.matrix
    ]
    if not matrices:
        return {}
    weights, layouts = load_packed(matrices, threads, cache_bytes)
    for product, layout in zip(products, layouts, strict=True):
        product.layout = layout
    return {_WEIGHTS: weights}


def _plan_swap(node: Node, wiring: Wiring, path: Path) -> _Swap | None:
    if node.op_type == schema.ROUTER:
        return _Swap([node], node.op_type, node.input, node.output, attributes(node))
    if node.op_type == schema.EXPERTS:
        return _plan_experts(node, wiring, path)
    if node.op_type == schema.HEAD_MATMUL:
        return _plan_heads(node, wiring, path)
    if not (matrix := Matrix.of_node(node, wiring, path)):
        return None
    product = _Product(matrix.depth, matrix.columns, matrix)
    if node.op_type == schema.PANEL_GATHER:
        return _Swap(
            [node], _GATHER, [product, node.input[0]], node.output, {}, {"matrix": product}
        )
    return _plan_matmul(node, product, matrix, wiring)


def _plan_experts(node: Node, wiring: Wiring, path: Path) -> _Swap:
    stored = attributes(node)
    count, width, inner_width = stored["num_experts"], stored["width"], stored["inner_width"]
    activation = schema.Activation(stored["activation"].decode(), stored["alpha"], stored["limit"])
    products = {
        "up": _Product(width, inner_width, activation=activation),
        "down": _Product(inner_width, width),
    }
    for index, (name, product) in enumerate(products.items()):
        tensors = [wiring.constants[each] for each in node.input[5 + index :: 2] if each]
        _bind_stack(product, count, tensors, stored, name, path)
    op_type = "PackedExperts" if products["up"].matrix else "FloatExperts"
    inputs: list[str | _Product] = [*node.input[:5], *products.values()]
    keys = {"num_experts": count, "reads_ahead": stored.get("reads_ahead", 0)}
    return _Swap([node], op_type, inputs, node.output, keys, products)


def _plan_heads(node: Node, wiring: Wiring, path: Path) -> _Swap:
    stored = attributes(node)
    count, product = stored["num_heads"], _Product(stored["K"], stored["N"])
    tensors = [wiring.constants[each] for each in node.input[1:] if each]
    _bind_stack(product, count, tensors, stored, "matrix", path)
    op_type = "PackedHeadMatMul" if product.matrix else "FloatHeadMatMul"
    inputs: list[str | _Product] = [product, node.input[0]]
    return _Swap([node], op_type, inputs, node.output, {"num_experts": count}, {"matrix": product})


def _bind_stack(
    product: _Product,
    count: int,
    tensors: Sequence[onnx.TensorProto],
    stored: dict[str, Any],
    name: str,
    path: Path,
) -> None:
    """Gives a product its `count` matrices, which the `stored` attributes describe under `name`."""
    if described := stored.get(f"{name}_format"):
        form = WeightFormat.from_json(described)
    elif len(tensors) > 1:
        form = WeightFormat(stored[f"{name}_bits"], stored[f"{name}_block_size"])
    else:
        product.weights = tensors[0].name
        return
    shape = count, product.columns * (1 + product.activation.has_gate), product.depth
    product.matrix = Matrix(path, tensors, *shape, form)
    product.rotate = bool(stored[f"{name}_rotated"])


@dataclass
class _Fused:
    """A matmul, and as much of its surroundings as it has absorbed so far."""

    product: _Product
    source: str
    output: str
    absorbed: list[Node]
    bias: str = ""
    skip: str = ""
    sum: str = ""
    norm: str = ""
    epsilon: float = 0.0


def _plan_matmul(matmul: Node, product: _Product, matrix: Matrix, wiring: Wiring) -> _Swap:
    plan = _Fused(product, matmul.input[0], matmul.output[0], [matmul], "".join(matmul.input[5:6]))
    rotation = wiring.private_maker(plan.source, schema.HADAMARD)
    if rotation and len(rotation.input) == 1:
        plan.source, product.rotate = rotation.input[0], True
        plan.absorbed.append(rotation)
    _absorb_norm(plan, wiring)
    _absorb_followers(plan, matrix, wiring)
    followers = []
    if matrix.is_gated and not product.activation.has_gate:
        followers = _part_gates(plan.output, matrix.columns)
        plan.output = followers[2].input[0]
    inputs: list[str | _Product] = [product, plan.source, plan.skip, plan.norm, plan.bias]
    outputs = [plan.output, plan.sum] if plan.skip else [plan.output]
    keys, products = {"epsilon": plan.epsilon}, {"matrix": product}
    return _Swap(plan.absorbed, "PackedMatMul", inputs, outputs, keys, products, followers)


def _absorb_followers(plan: _Fused, matrix: Matrix, wiring: Wiring) -> None:
    """Stored panels are gated or not. Others will be packed as the nodes here want them."""
    if matrix.is_gated:
        biased = wiring.only_reader(plan.output, "Add")
        if not _find_gate(biased.output[0] if biased else plan.output, wiring):
            return
    _absorb_bias(plan, wiring)
    is_possible = matrix.is_gated or not matrix.is_in_panels
    if is_possible and (gate := _find_gate(plan.output, wiring)):
        kind, nodes = gate
        plan.output, plan.product.activation = nodes[-1].output[0], schema.Activation(kind)
        plan.product.columns //= 2
        plan.absorbed += nodes
    _absorb_gelu(plan, wiring)


def _part_gates(output: str, width: int) -> list[Node]:
    """Puts the columns of gated panels in order, for a reader such as an adapter."""
    mixed, split, parted, pairs, row = (f"{output}.parting_{step}" for step in range(5))
    return [
        helper.make_node("Constant", [], [pairs], value_ints=[-1, width // PANEL, 2, PANEL // 2]),
        helper.make_node("Constant", [], [row], value_ints=[-1, width]),
        helper.make_node("Reshape", [mixed, pairs], [split]),
        helper.make_node("Transpose", [split], [parted], perm=[0, 2, 1, 3]),
        helper.make_node("Reshape", [parted, row], [output]),
    ]


def _absorb_norm(plan: _Fused, wiring: Wiring) -> None:
    if norm := wiring.private_maker(plan.source, "SimplifiedLayerNormalization"):
        if attributes(norm).get("axis", -1) != -1 or any(map(wiring.is_used, norm.output[1:])):
            return
        plan.source, plan.norm = norm.input
        plan.epsilon = attributes(norm).get("epsilon", 1e-5)
    elif norm := wiring.private_maker(plan.source, "SkipSimplifiedLayerNormalization"):
        if any(norm.input[3:]) or any(map(wiring.is_used, norm.output[1:3])):
            return
        plan.source, plan.skip, plan.norm = norm.input[:3]
        plan.sum = "".join(norm.output[3:]) or f"{norm.output[0]}.sum"
        plan.epsilon = attributes(norm).get("epsilon", 1e-12)
    else:
        return
    plan.absorbed.append(norm)


def _absorb_bias(plan: _Fused, wiring: Wiring) -> None:
    add = wiring.only_reader(plan.output, "Add")
    bias = wiring.constants.get(add.input[1]) if add and not plan.bias else None
    if add and bias and list(bias.dims) == [plan.product.columns]:
        plan.output, plan.bias = add.output[0], bias.name
        plan.absorbed.append(add)


def _absorb_factor(swap: _Swap, wiring: Wiring, path: Path) -> None:
    """Granite scales each block's result, which the last product's unit can do for nothing."""
    if swap.op_type not in ("PackedMatMul", "PackedExperts") or swap.followers:
        return
    *_, product = swap.products.values()
    bias, scaling = swap.inputs[4], wiring.only_reader(swap.outputs[0], "Mul")
    factor = scaling and wiring.constants.get(scaling.input[1])
    is_linear = not bias and product.activation == schema.Activation()
    if scaling and factor and list(factor.dims) in ([], [1]) and is_linear:
        product.factor = read_tensor(path, factor).item()
        swap.outputs = [scaling.output[0], *swap.outputs[1:]]
        swap.replaced.append(scaling)


def _absorb_gelu(plan: _Fused, wiring: Wiring) -> None:
    kind, activation = _find_activation(plan.output, wiring)
    if kind in ("gelu", "gelu_tanh") and not plan.product.activation.has_gate:
        plan.output = activation[0].output[0]
        plan.product.activation = schema.Activation(kind)
        plan.absorbed += activation


def _find_gate(source: str, wiring: Wiring) -> tuple[str, list[Node]] | None:
    """Its kind, and its nodes in order."""
    split = wiring.only_reader(source, "Split")
    if not split or attributes(split) != {"axis": -1, "num_outputs": 2}:
        return None
    gate, up = split.output
    kind, activation = _find_activation(gate, wiring)
    product = wiring.only_reader(up, "Mul")
    if activation and product and wiring.readers(activation[-1].output[0]) == [product]:
        return f"{kind}_gate", [split, *activation, product]
    return None


def _find_activation(source: str, wiring: Wiring) -> tuple[str, list[Node]]:
    readers = wiring.readers(source)
    match [node.op_type for node in readers]:
        case ["Gelu"]:
            is_tanh = attributes(readers[0]) == {"approximate": b"tanh"}
            return "gelu_tanh" if is_tanh else "gelu", readers
        case ["Sigmoid", "Mul"] if wiring.readers(readers[0].output[0]) == readers[1:]:
            return "silu", readers
    return "none", []
