"""Swaps a stored graph's matmuls and experts for the operators that run them, and packs weights.

A `PackedMatMul` also takes over the nodes around its `MatMulNBits`:

    norm and residual sum -> Hadamard -> MatMulNBits -> bias -> GELU, or activation(gate) * up
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from despina.kernels import library, schema
from despina.runners.paged.packed_cache import load_packed
from despina.runners.paged.packing import Layout, Matrix
from despina.runners.paged.wiring import Node, Wiring, drop_unused_constants
from despina.runners.stored import attributes

_WEIGHTS = "packed_weights"

#: A rotated row has no outliers left, so this many of its values can share a scale. That pays only
#: with a dot product of bytes. Other x86 builds need the precision for keeping pairs within int16.
_ROTATED_GROUP_SIZE = 128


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
    #: Known once it is packed.
    layout: Layout | None = None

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
        is_smooth = self.rotate and layout.block_size > layout.unjoined_block_size
        has_long_groups = is_smooth and library.INSTRUCTION_SETS[isa] in library.BYTE_DOT_SETS
        return described | {
            "offset": layout.offset,
            "bits": self.matrix.bits,
            "block_size": layout.block_size,
            "scale_bytes": layout.scale_bytes,
            "has_zero_points": layout.has_zero_points,
            "group_size": _ROTATED_GROUP_SIZE if has_long_groups else layout.unjoined_block_size,
            "rotate": int(self.rotate),
        }


@dataclass
class _Swap:
    """A node to be made, and the stored nodes that it replaces."""

    replaced: list[Node]
    op_type: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: dict[str, Any]
    products: dict[str, _Product] = field(default_factory=dict)

    def node(self, isa: int, threads: int) -> Node:
        described: dict[str, Any] = self.attributes | {"isa": isa, "threads": threads}
        for name, product in self.products.items():
            described |= {f"{name}.{key}": value for key, value in product.attributes(isa).items()}
        name = f"{self.outputs[0]}.packed"
        return helper.make_node(
            self.op_type, self.inputs, self.outputs, name, domain=schema.DOMAIN, **described
        )


def fuse_matmuls(
    graph: onnx.GraphProto, path: Path, *, isa: int, threads: int, cache_bytes: int = 0
) -> dict[str, NDArray[np.uint8]]:
    """Rewrites `graph`, which was read from `path`. Returns what each run must now be fed too.

    `cache_bytes` is the limit of the packed weights' cache on disk.
    """
    wiring = Wiring(graph)
    swaps = [swap for node in graph.node if (swap := _plan_swap(node, wiring, path))]
    if not swaps:
        return {}
    products = [product for swap in swaps for product in swap.products.values()]
    feeds = _pack([product for product in products if product.matrix], threads, cache_bytes)
    replaced = {node.output[0] for swap in swaps for node in swap.replaced}
    nodes = [node for node in graph.node if node.output[0] not in replaced]
    nodes += [swap.node(isa, threads) for swap in swaps]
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
    """Lays every quantised matrix out in one array, and sets its product's layout."""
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
    matrix = Matrix.of_matmul(node, wiring, path)
    return _plan_matmul(node, matrix, wiring) if matrix else None


def _plan_experts(node: Node, wiring: Wiring, path: Path) -> _Swap:
    stored = attributes(node)
    count, width, inner_width = stored["num_experts"], stored["width"], stored["inner_width"]
    activation = schema.Activation(stored["activation"].decode(), stored["alpha"], stored["limit"])
    products = {
        "up": _Product(width, inner_width, activation=activation),
        "down": _Product(inner_width, width),
    }
    rows_and_biases, values, scales = node.input[:5], node.input[5:7], node.input[7:9]
    op_type, weights = ("PackedExperts", [_WEIGHTS]) if any(scales) else ("FloatExperts", values)
    for index, (name, product) in enumerate(products.items()):
        if any(scales):
            tensors = [wiring.constants[each] for each in node.input[5 + index :: 2] if each]
            shape = count, product.columns * (1 + product.activation.has_gate), product.depth
            bits, block_size = stored[f"{name}_bits"], stored[f"{name}_block_size"]
            product.matrix = Matrix(path, tensors, *shape, bits, block_size)
            product.rotate = bool(stored[f"{name}_rotated"])
    inputs = [*rows_and_biases, *weights]
    return _Swap([node], op_type, inputs, node.output, {"num_experts": count}, products)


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


def _plan_matmul(matmul: Node, matrix: Matrix, wiring: Wiring) -> _Swap:
    product = _Product(matrix.depth, matrix.columns, matrix)
    plan = _Fused(product, matmul.input[0], matmul.output[0], [matmul], "".join(matmul.input[5:6]))
    if rotation := wiring.private_maker(plan.source, schema.HADAMARD):
        plan.source, product.rotate = rotation.input[0], True
        plan.absorbed.append(rotation)
    _absorb_norm(plan, wiring)
    _absorb_bias(plan, wiring)
    _absorb_gate(plan, wiring)
    _absorb_gelu(plan, wiring)
    inputs = [_WEIGHTS, plan.source, plan.skip, plan.norm, plan.bias]
    outputs = [plan.output, plan.sum] if plan.skip else [plan.output]
    epsilon = {"epsilon": plan.epsilon}
    return _Swap(plan.absorbed, "PackedMatMul", inputs, outputs, epsilon, {"matrix": product})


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


def _absorb_gelu(plan: _Fused, wiring: Wiring) -> None:
    kind, activation = _find_activation(plan.output, wiring)
    if kind == "gelu" and not plan.product.activation.has_gate:
        plan.output = activation[0].output[0]
        plan.product.activation = schema.Activation(kind)
        plan.absorbed += activation


def _absorb_gate(plan: _Fused, wiring: Wiring) -> None:
    split = wiring.only_reader(plan.output, "Split")
    if not split or attributes(split) != {"axis": -1, "num_outputs": 2}:
        return
    gate, up = split.output
    kind, activation = _find_activation(gate, wiring)
    product = wiring.only_reader(up, "Mul")
    if activation and product and wiring.readers(activation[-1].output[0]) == [product]:
        plan.output = product.output[0]
        plan.product.activation = schema.Activation(f"{kind}_gate")
        plan.product.columns //= 2
        plan.absorbed += [split, *activation, product]


def _find_activation(source: str, wiring: Wiring) -> tuple[str, list[Node]]:
    readers = wiring.readers(source)
    match [node.op_type for node in readers]:
        case ["Gelu"]:
            is_tanh = attributes(readers[0]) == {"approximate": b"tanh"}
            return "gelu_tanh" if is_tanh else "gelu", readers
        case ["Sigmoid", "Mul"] if wiring.readers(readers[0].output[0]) == readers[1:]:
            return "silu", readers
    return "none", []
