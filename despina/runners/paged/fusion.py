"""Swaps each `MatMulNBits` for our `PackedMatMul`, which also takes over the nodes around it.

norm and residual sum -> Hadamard -> MatMulNBits -> Split -> activation(gate) * up
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from despina.kernels import library, schema
from despina.runners.memory import reserve
from despina.runners.paged.packing import Matrix
from despina.runners.paged.wiring import Node, Wiring, drop_unused_constants
from despina.runners.stored import attributes

_WEIGHTS = "packed_weights"
_NO_GATE, _SILU, _GELU_TANH = range(3)

#: A rotated row has no outliers left, so this many of its values can share a scale. That pays only
#: with VNNI. The other x86 builds need the precision for keeping pairs of products within int16.
_ROTATED_GROUP_SIZE = 128


@dataclass
class _Fused:
    matrix: Matrix
    source: str
    output: str
    bias: str
    absorbed: list[Node] = field(default_factory=list)
    skip: str = ""
    sum: str = ""
    norm: str = ""
    epsilon: float = 0.0
    rotate: bool = False
    gate: int = _NO_GATE

    def node(self, offset: int, isa: int, threads: int) -> Node:
        matrix = self.matrix
        is_smooth = self.rotate and matrix.block_size > matrix.stored_block_size
        has_long_groups = is_smooth and library.INSTRUCTION_SETS[isa] == "vnni"
        return helper.make_node(
            "PackedMatMul",
            [_WEIGHTS, self.source, self.skip, self.norm, self.bias],
            [self.output, self.sum] if self.skip else [self.output],
            name=f"{self.output}.packed",
            domain=schema.DOMAIN,
            isa=isa,
            threads=threads,
            offset=offset,
            depth=matrix.depth,
            columns=matrix.columns // 2 if self.gate else matrix.columns,
            bits=matrix.bits,
            block_size=matrix.block_size,
            scale_bytes=matrix.scales.itemsize,
            group_size=_ROTATED_GROUP_SIZE if has_long_groups else matrix.stored_block_size,
            rotate=int(self.rotate),
            gate=self.gate,
            epsilon=self.epsilon,
        )


def fuse_matmuls(
    graph: onnx.GraphProto, path: Path, *, isa: int, threads: int
) -> dict[str, NDArray[np.uint8]]:
    """Rewrites `graph`, which was read from `path`. Returns what each run must now be fed too."""
    wiring = Wiring(graph)
    plans = [
        _plan(node, matrix, wiring)
        for node in graph.node
        if (matrix := Matrix.read(node, wiring, path))
    ]
    if not plans:
        return {}
    offsets = np.cumsum([0, *(plan.matrix.packed_bytes() for plan in plans)]).tolist()
    weights = reserve(offsets.pop())
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(_pack, plans, np.split(weights, offsets[1:])))

    absorbed = {node.output[0] for plan in plans for node in plan.absorbed}
    nodes = [node for node in graph.node if node.output[0] not in absorbed]
    nodes += [plan.node(offset, isa, threads) for plan, offset in zip(plans, offsets, strict=True)]
    graph.ClearField("node")
    graph.node.extend(nodes)  # ONNX Runtime puts them in order.
    graph.input.append(helper.make_tensor_value_info(_WEIGHTS, onnx.TensorProto.UINT8, ["bytes"]))
    drop_unused_constants(graph)
    return {_WEIGHTS: weights}


def _pack(plan: _Fused, target: NDArray[np.uint8]) -> None:
    plan.matrix.pack(target, gated=plan.gate != _NO_GATE)


def _plan(matmul: Node, matrix: Matrix, wiring: Wiring) -> _Fused:
    bias = "".join(matmul.input[5:6])
    plan = _Fused(matrix, matmul.input[0], matmul.output[0], bias, [matmul])
    if rotation := wiring.private_maker(plan.source, schema.HADAMARD):
        plan.source, plan.rotate = rotation.input[0], True
        plan.absorbed.append(rotation)
    _absorb_norm(plan, wiring)
    if not bias:
        _absorb_gate(plan, wiring)
    return plan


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


def _absorb_gate(plan: _Fused, wiring: Wiring) -> None:
    split = wiring.only_reader(plan.output, "Split")
    if not split or attributes(split) != {"axis": -1, "num_outputs": 2}:
        return
    gate, up = split.output
    kind, activation = _find_activation(gate, wiring)
    product = wiring.only_reader(up, "Mul")
    if activation and product and wiring.readers(activation[-1].output[0]) == [product]:
        plan.output, plan.gate = product.output[0], kind
        plan.absorbed += [split, *activation, product]


def _find_activation(source: str, wiring: Wiring) -> tuple[int, list[Node]]:
    readers = wiring.readers(source)
    match [node.op_type for node in readers]:
        case ["Gelu"] if attributes(readers[0]) == {"approximate": b"tanh"}:
            return _GELU_TANH, readers
        case ["Sigmoid", "Mul"] if wiring.readers(readers[0].output[0]) == readers[1:]:
            return _SILU, readers
    return _NO_GATE, []
