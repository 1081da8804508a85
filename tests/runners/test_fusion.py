"""Our matmul, reached as the runner reaches it: by rewriting a graph that has `MatMulNBits`."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from despina.errors import SetupError
from despina.kernels import schema
from despina.kernels.library import BYTE_DOT_SETS, INSTRUCTION_SETS
from despina.kernels.panels import pack_codes
from despina.runners.paged.fusion import fuse_matmuls
from despina.runners.session import open_packed_session
from tests.kernels.operators import BUILDS, as_int8, make_model, normal, peak_value, run_node

MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class Case:
    depth: int = 192
    columns: int = 96
    bits: int = 8
    block_size: int = 32
    scales: str = "float16"  # or float32, or by_column
    rotate: bool = False
    norm: str | None = None  # plain or skip
    gate: str | None = None  # silu, gelu or exact_gelu
    #: A bias in a node of its own, and then GELU with no gate and this approximation.
    plain_gelu: str | None = None
    bias: bool = False
    zero_points: bool = False

    @property
    def is_standard(self):
        return self.bits in (4, 8) and not self.zero_points


class Projection:
    def __init__(self, case):
        self.case = case
        rng = np.random.default_rng(1)
        blocks = -(-case.depth // case.block_size)
        self.codes = rng.integers(2**case.bits, size=(case.columns, blocks, case.block_size))
        scales = normal(rng, case.columns, 1 if case.scales == "by_column" else blocks)
        scales = (scales / 2**case.bits / 4).astype("f2" if case.scales == "float16" else "f4")
        self.scales = np.broadcast_to(scales, (case.columns, blocks)).astype(np.float32)
        self.gains, self.bias = normal(rng, case.depth), normal(rng, case.columns)
        self.x, self.skip = normal(rng, 2, 40, case.depth)
        shifts = normal(rng, case.columns, blocks).astype("f2") * case.zero_points
        self.zero_points = shifts.astype(np.float32) + 2 ** (case.bits - 1)

    def model(self, **overrides):
        case, nodes, node = self.case, [], helper.make_node
        if case.norm == "plain":
            nodes.append(node("SimplifiedLayerNormalization", ["x", "gains"], ["n"], epsilon=0.1))
        if case.norm == "skip":
            ports = ["x", "skip", "gains"], ["n", "", "", "sum"]
            nodes.append(
                node("SkipSimplifiedLayerNormalization", *ports, domain=MICROSOFT, epsilon=0.1)
            )
        if case.rotate:
            nodes.append(schema.hadamard("n" if nodes else "x", "rotated"))
        inputs = [nodes[-1].output[0] if nodes else "x", "codes", "scales"]
        inputs += ["", "", "bias"] if case.bias else []
        shape = {"K": case.depth, "N": case.columns, "bits": case.bits, "accuracy_level": 4}
        shape |= {"block_size": case.block_size} | overrides
        if case.is_standard:
            nodes.append(node("MatMulNBits", inputs, ["y"], domain=MICROSOFT, **shape))
        else:
            inputs += ["zeros"] * case.zero_points
            del shape["accuracy_level"]
            nodes.append(node(schema.BLOCK_MATMUL, inputs, ["y"], domain=schema.DOMAIN, **shape))
        if case.plain_gelu:
            nodes.append(node("Add", ["y", "bias"], ["biased"]))
            nodes.append(node("Gelu", ["biased"], ["z"], approximate=case.plain_gelu))
        if case.gate:
            silu = [node("Sigmoid", ["gate"], ["s"]), node("Mul", ["gate", "s"], ["a"])]
            gelu = [
                node("Gelu", ["gate"], ["a"], approximate="tanh" if case.gate == "gelu" else "none")
            ]
            nodes.append(node("Split", ["y"], ["gate", "up"], axis=-1, num_outputs=2))
            nodes += [*(silu if case.gate == "silu" else gelu), node("Mul", ["a", "up"], ["z"])]
        codes = pack_codes(self.codes.astype(np.uint8), case.bits)
        constants = {"codes": codes, "scales": self.scales, "zeros": self.zero_points}
        constants |= {"gains": self.gains, "bias": self.bias}
        outputs = [nodes[-1].output[0], *(["sum"] if case.norm == "skip" else [])]
        model = make_model(nodes, {"x": self.x, "skip": self.skip}, outputs)
        model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in constants.items())
        return model

    def fused(self, isa, threads=2):
        model = self.model()
        weights = fuse_matmuls(model.graph, Path("model.onnx"), isa=isa, threads=threads)
        assert [node.op_type for node in model.graph.node] == ["PackedMatMul"]
        session = open_packed_session(model, Path("model.onnx"), threads)
        return lambda rows: session.run(
            None, {"x": self.x[rows], "skip": self.skip[rows]} | weights
        )

    def expected(self, isa):
        """The NumPy twin."""
        case = self.case
        x = self.x + self.skip if case.norm == "skip" else self.x
        if case.norm:
            x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1) * self.gains
        x = schema.rotate(x) if case.rotate else x
        build = INSTRUCTION_SETS[isa]
        group = case.block_size if case.bits > 4 else min(case.block_size, 64)
        if case.rotate and case.scales == "by_column" and build in BYTE_DOT_SETS:
            group = 128
        by_pairs = case.bits == 8 and build in ("avx2", "avx512")
        groups = np.hsplit(x, range(group, case.depth, group))
        x = np.hstack([as_int8(part, by_pairs, peak_value(build, case.bits)) for part in groups])
        weights = (self.codes - self.zero_points[..., None]) * self.scales[..., None]
        y = x @ weights.reshape(case.columns, -1)[:, : case.depth].T + case.bias * self.bias
        if case.plain_gelu:
            return (tanh_gelu if case.plain_gelu == "tanh" else exact_gelu)(y + self.bias)
        if not case.gate:
            return y
        gate, up = np.hsplit(y, 2)
        if case.gate == "exact_gelu":
            return exact_gelu(gate) * up
        if case.gate == "silu":
            return gate / (1 + np.exp(-gate)) * up
        return tanh_gelu(gate) * up


def tanh_gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def exact_gelu(x):
    return x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5))


CASES = [
    Case(),
    Case(bits=4, bias=True),
    Case(depth=100, columns=37, scales="float32", norm="plain"),
    Case(depth=200, columns=5, bits=4, block_size=128, scales="float32"),
    Case(depth=130, bits=4, block_size=256),
    Case(depth=20, columns=33, bits=4),
    Case(block_size=64, scales="by_column"),
    Case(depth=320, block_size=64, scales="by_column", rotate=True, norm="skip", gate="silu"),
    Case(columns=42, bits=4, block_size=64, rotate=True, norm="plain", gate="gelu"),
    Case(columns=42, bias=True, gate="silu"),
    Case(columns=42, gate="exact_gelu"),
    Case(columns=42, plain_gelu="none"),
    Case(columns=42, plain_gelu="tanh"),
    Case(depth=16384, columns=32),  # several bands
    Case(bits=4, zero_points=True, norm="skip", gate="silu"),
    Case(depth=200, columns=5, bits=4, block_size=128, scales="float32", zero_points=True),
    Case(bits=5),
    Case(depth=100, columns=37, bits=5, block_size=64, zero_points=True),
    Case(depth=176, columns=42, bits=6, block_size=16, gate="gelu"),
    Case(depth=32, zero_points=True),
]


@pytest.mark.parametrize("isa", BUILDS)
@pytest.mark.parametrize("case", CASES)
def test_matches_the_twin(isa, case):
    projection = Projection(case)
    y, *rest = projection.fused(isa)(np.s_[:])
    expected = projection.expected(isa)
    errors = np.abs(y - expected).max(axis=1) / np.abs(expected).max()
    # A value on the edge between two int8 steps may fall either way, in the odd row.
    assert np.quantile(errors, 0.9) < 1e-5
    assert errors.max() < 5e-3
    for total in rest:
        np.testing.assert_array_equal(total, projection.x + projection.skip)


@pytest.mark.parametrize("case", [case for case in CASES if case.is_standard])
def test_agrees_with_the_graph_that_it_replaces(case):
    projection = Projection(case)
    stock = open_packed_session(projection.model(accuracy_level=1), Path("model.onnx"), 1)
    expected = stock.run(None, {"x": projection.x, "skip": projection.skip})[0]
    error = projection.fused(BUILDS[-1])(np.s_[:])[0] - expected
    assert np.linalg.norm(error) < 0.015 * np.linalg.norm(expected)


@pytest.mark.parametrize("isa", BUILDS)
@pytest.mark.parametrize("case", CASES)
def test_a_row_has_the_same_bits_in_any_batch(isa, case):
    projection = Projection(case)
    whole, run = projection.fused(isa, threads=1)(np.s_[:])[0], projection.fused(isa, threads=3)
    for count in range(15):
        rows = np.s_[count : 2 * count]
        np.testing.assert_array_equal(run(rows)[0], whole[rows])


@pytest.mark.parametrize("isa", BUILDS)
@pytest.mark.parametrize("bits", [4, 5, 6, 8])
@pytest.mark.parametrize("pattern", [(-3, -3), (3, 3), (3, -3), (3, 0), (1.4, 1.6)])
def test_extreme_values_neither_saturate_nor_divide_by_zero(isa, bits, pattern):
    projection = Projection(Case(bits=bits, block_size=128))
    projection.codes[::2], projection.codes[1::2] = 2**bits - 1, 0
    projection.x[:, ::2], projection.x[:, 1::2] = pattern
    expected = projection.expected(isa)
    projection.x[0] = expected[0] = 0
    np.testing.assert_allclose(projection.fused(isa)(np.s_[:])[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("case", "shape", "is_absorbed"),
    [
        (Case(norm="skip"), (), True),
        (Case(), (96,), False),
        (Case(bias=True), (), False),
        (Case(gate="silu"), (), False),
    ],
)
def test_one_factor_after_a_plain_product_is_absorbed(case, shape, is_absorbed):
    projection = Projection(case)
    model, [plain, *_] = projection.model(), projection.fused(BUILDS[-1])(np.s_[:])
    graph, output = model.graph, model.graph.output[0]
    graph.node.append(helper.make_node("Mul", [output.name, "factor"], ["scaled"]))
    graph.initializer.append(numpy_helper.from_array(np.full(shape, -0.22, "f4"), "factor"))
    output.name = "scaled"
    feeds = fuse_matmuls(graph, Path("model.onnx"), isa=BUILDS[-1], threads=1)
    assert (len(graph.node) == 1) == is_absorbed
    session = open_packed_session(model, Path("model.onnx"), 1)
    [found, *_] = session.run(None, feeds | {"x": projection.x, "skip": projection.skip})
    np.testing.assert_allclose(found, plain * -0.22, atol=1e-6)


def test_a_tensor_that_others_read_is_not_fused_away():
    model = Projection(Case(norm="plain", gate="silu")).model()
    for name in ("n", "up"):
        model.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
    fuse_matmuls(model.graph, Path("model.onnx"), isa=0, threads=1)
    assert {"n", "up"} <= {name for node in model.graph.node for name in node.output}


@pytest.mark.parametrize("change", [{"accuracy_level": 1}, {"block_size": 16}, {"bits": 2}, {}])
def test_other_forms_are_left_to_onnx_runtime(change):
    model = Projection(Case()).model(**change)
    if not change:
        model.graph.node[0].input.append("zero_points")
    assert fuse_matmuls(model.graph, Path("model.onnx"), isa=0, threads=1) == {}
    assert model.graph.node[0].op_type == "MatMulNBits"


def test_weights_of_the_wrong_shape_are_refused():
    with pytest.raises(SetupError, match="do not have the shape"):
        fuse_matmuls(Projection(Case()).model(N=97).graph, Path("model.onnx"), isa=0, threads=1)


def test_input_of_the_wrong_shape_is_an_error():
    projection = Projection(replace(Case(), norm="skip"))
    run = projection.fused(0)
    projection.skip = projection.skip[1:]
    with pytest.raises(Exception, match="input 2 must have"):
        run(np.s_[:])
    projection.x = projection.x[:, 1:]
    with pytest.raises(Exception, match="must be 192 wide"):
        run(np.s_[:])


def test_a_rotation_of_longer_runs_matches_numpy():
    feeds = {"x": normal(np.random.default_rng(2), 3, 1024), "size": np.array([512])}
    (rotated,) = run_node(schema.hadamard("x", "y", "size"), feeds)
    np.testing.assert_allclose(rotated, schema.rotate(feeds["x"], 512), atol=1e-5)


def test_the_rotation_alone_matches_numpy_and_undoes_itself():
    x = normal(np.random.default_rng(2), 3, 128)
    (rotated,) = run_node(schema.hadamard("x", "y"), {"x": x})
    np.testing.assert_allclose(rotated, schema.rotate(x), atol=1e-5)
    np.testing.assert_allclose(schema.rotate(rotated), x, atol=1e-5)
