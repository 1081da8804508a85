"""The router and the experts, against their NumPy twins."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from despina.kernels import schema
from despina.kernels.library import BYTE_DOT_SETS, INSTRUCTION_SETS
from despina.kernels.panels import pack_codes
from despina.kernels.schema import Activation, Routing
from despina.runners.paged.fusion import fuse_matmuls
from despina.runners.session import open_packed_session
from tests.kernels.operators import BUILDS, as_int8, make_model, normal, peak_value, sigmoid, silu

NUM_EXPERTS, TOP_K = 6, 3


def load(node, feeds, constants, isa=BUILDS[-1], threads=2):
    """Loads a stored node as the runner does."""
    model = make_model([node], feeds, node.output)
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in constants.items())
    for output in model.graph.output[1:]:
        output.type.tensor_type.elem_type = TensorProto.INT32
    weights = fuse_matmuls(model.graph, Path("model.onnx"), isa=isa, threads=threads)
    session = open_packed_session(model, Path("model.onnx"), threads)
    return lambda **inputs: session.run(None, inputs | weights)


def router_twin(rows, routing, weight, bias=0, choice_bias=0, gains=None):
    logits = rows.astype(np.float64) @ weight.T + bias
    powers = np.exp(logits)
    softmax = powers / powers.sum(1, keepdims=True)
    scores = sigmoid(logits) if routing.scoring == "sigmoid" else softmax
    groups = (scores + choice_bias).reshape(len(rows), routing.num_groups, -1)
    ranks = np.argsort(np.argsort(-np.sort(groups)[..., -2:].sum(-1)))
    groups[ranks >= routing.top_groups] = -np.inf
    ids = np.argsort(-groups.reshape(len(rows), -1))[:, : routing.top_k]
    shares = np.take_along_axis(scores, ids, 1)
    if routing.renormalize:
        shares /= shares.sum(1, keepdims=True) + routing.epsilon
    return shares if gains is None else shares * gains[ids], ids


def make_router(routing, vectors, **target):
    rng = np.random.default_rng(0)
    rows = normal(rng, 50, 70)
    constants = {"weight": normal(rng, routing.num_experts, 70) / 8}
    constants |= {name: normal(rng, routing.num_experts) for name in vectors}
    node = schema.router("rows", "shares", "ids", routing, **{name: name for name in constants})
    return rows, constants, load(node, {"rows": rows}, constants, **target)


ROUTERS = [
    (Routing(32, 8), []),
    (Routing(13, 3, renormalize=False), ["bias", "gains"]),
    (Routing(1, 1, "sigmoid", renormalize=False), []),
    (Routing(20, 4, "sigmoid", epsilon=0.1, num_groups=5, top_groups=2), ["choice_bias"]),
]


@pytest.mark.parametrize("isa", BUILDS)
@pytest.mark.parametrize(("routing", "vectors"), ROUTERS)
def test_the_router_matches_its_twin_with_the_same_bits_in_any_batch(isa, routing, vectors):
    rows, constants, run = make_router(routing, vectors, isa=isa)
    shares, ids = run(rows=rows)
    expected_shares, expected_ids = router_twin(rows, routing, **constants)
    np.testing.assert_array_equal(ids, expected_ids)
    np.testing.assert_allclose(shares, expected_shares, rtol=1e-5)
    for count in range(6):
        part = np.s_[count : 2 * count]
        np.testing.assert_array_equal(run(rows=rows[part])[0], shares[part])


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
@pytest.mark.parametrize(("routing", "vectors"), ROUTERS)
def test_any_row_gets_different_experts_that_exist(routing, vectors, value):
    rows, _, run = make_router(routing, vectors)
    [ids] = run(rows=np.full_like(rows[:1], value))[1]
    assert len(set(ids) & set(range(routing.num_experts))) == routing.top_k


def test_groups_that_cannot_hold_the_choices_are_refused():
    rows, _, run = make_router(Routing(8, 3, num_groups=4, top_groups=1), [])
    with pytest.raises(InvalidArgument, match="do not fit together"):
        run(rows=rows)


@dataclass(frozen=True)
class Case:
    bits: int
    width: int
    inner_width: int
    activation: Activation = field(default=Activation("silu_gate"))
    rotated: bool = False
    bias: bool = False
    num_tokens: int = 40
    zero_points: bool = False


class Matrices:
    def __init__(self, case, name, columns, depth, rng):
        self.case, self.depth, self.block_size = case, depth, 64 if case.rotated else 32
        self.bias = normal(rng, NUM_EXPERTS, columns) * case.bias
        self.constants = {f"{name}.bias": self.bias} if case.bias else {}
        bias = "".join(self.constants)
        if case.bits == 32:
            self.weights = normal(rng, NUM_EXPERTS, columns, depth) / depth**0.5
            self.constants[name] = self.weights
            self.stored = schema.ExpertMatrices(name, bias)
            return
        shape = NUM_EXPERTS, columns, -(-depth // self.block_size)
        codes = rng.integers(2**case.bits, size=(*shape, self.block_size), dtype=np.uint8)
        self.by_column = case.rotated and case.bits == 8
        scales = normal(rng, *shape[:2], 1 if self.by_column else shape[2]) * 4 / 2**case.bits
        scales = np.broadcast_to(scales / depth**0.5, shape).astype(np.float32)
        zero_points = normal(rng, *shape) * case.zero_points + 2 ** (case.bits - 1)
        levels = codes - zero_points[..., None]
        self.weights = (levels * scales[..., None]).reshape(*shape[:2], -1)[..., :depth]
        self.constants[name] = pack_codes(codes, case.bits)
        self.constants |= {f"{name}.scales": scales, f"{name}.zeros": zero_points}
        zeros = f"{name}.zeros" * case.zero_points
        self.stored = schema.ExpertMatrices(
            name, bias, f"{name}.scales", case.bits, self.block_size, case.rotated, zeros
        )

    def multiply(self, x, expert, build):
        if self.case.bits < 32:
            x = schema.rotate(x) if self.case.rotated else x
            group = 128 if self.by_column and build in BYTE_DOT_SETS else self.block_size
            by_pairs = self.case.bits == 8 and build in ("avx2", "avx512")
            groups = np.hsplit(x, range(group, self.depth, group))
            peak = peak_value(build, self.case.bits)
            x = np.hstack([as_int8(part, by_pairs, peak) for part in groups])
        return x @ self.weights[expert].T + self.bias[expert]


def activate(x, activation):
    if activation.kind == "relu_squared":
        return np.maximum(x, 0) ** 2
    gate, up = np.hsplit(x, 2)
    if activation.kind == "silu_gate":
        return silu(gate) * up
    if activation.kind == "gelu_tanh_gate":
        return gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * up
    gate, up = gate.clip(None, activation.limit), up.clip(-activation.limit, activation.limit)
    return gate * sigmoid(activation.alpha * gate) * (up + 1)


class Mixture:
    """No token chooses expert 0."""

    def __init__(self, case):
        self.case, rng = case, np.random.default_rng(1)
        columns = case.inner_width * (1 + case.activation.has_gate)
        self.up = Matrices(case, "up", columns, case.width, rng)
        self.down = Matrices(case, "down", case.width, case.inner_width, rng)
        ids = [rng.permutation(NUM_EXPERTS - 1)[:TOP_K] + 1 for _ in range(case.num_tokens)]
        self.feeds = {
            "rows": normal(rng, case.num_tokens, case.width),
            "shares": normal(rng, case.num_tokens, TOP_K),
            "ids": np.array(ids, np.int32),
        }

    def load(self, **target):
        node = schema.experts(
            *self.feeds,
            "y",
            up=self.up.stored,
            down=self.down.stored,
            num_experts=NUM_EXPERTS,
            width=self.case.width,
            inner_width=self.case.inner_width,
            activation=self.case.activation,
        )
        run = load(node, self.feeds, self.up.constants | self.down.constants, **target)
        return lambda part=np.s_[:]: run(**{k: v[part] for k, v in self.feeds.items()})[0]

    def twin(self, build):
        rows, shares, ids = self.feeds.values()
        result = np.zeros(rows.shape)
        for expert in range(NUM_EXPERTS):
            inner = activate(self.up.multiply(rows, expert, build), self.case.activation)
            share = (shares * (ids == expert)).sum(1, keepdims=True)
            result += share * self.down.multiply(inner, expert, build)
        return result


CLAMPED = Activation("clamped_silu_gate", alpha=1.7, limit=2.5)
CASES = [
    Case(32, 64, 32),
    Case(32, 37, 21, CLAMPED, bias=True),
    Case(32, 40, 70, Activation("relu_squared")),
    Case(8, 192, 128, rotated=True),
    Case(8, 70, 42, CLAMPED, bias=True),
    Case(8, 64, 50, Activation("relu_squared"), bias=True),
    Case(4, 128, 64, Activation("gelu_tanh_gate"), rotated=True),
    Case(4, 50, 36),
    Case(8, 8192, 16, num_tokens=90),  # several bands for each expert
    Case(5, 64, 40, zero_points=True),
]


@pytest.mark.parametrize("isa", BUILDS)
@pytest.mark.parametrize("case", CASES)
def test_the_experts_match_their_twin_with_the_same_bits_in_any_batch(isa, case):
    mixture = Mixture(case)
    whole, expected = mixture.load(isa=isa, threads=1)(), mixture.twin(INSTRUCTION_SETS[isa])
    errors = np.abs(whole - expected).max(axis=1) / np.abs(expected).max()
    # A value on the edge between two int8 steps may fall either way, in the odd row.
    assert np.quantile(errors, 0.8) < 1e-5
    assert errors.max() < (1e-5 if case.bits == 32 else 1e-2)
    run = mixture.load(isa=isa, threads=3)
    for count in range(15):
        np.testing.assert_array_equal(run(np.s_[count : 2 * count]), whole[count : 2 * count])


@pytest.mark.parametrize("isa", BUILDS)
@pytest.mark.parametrize("case", [Case(32, 37, 21), Case(8, 70, 42), CASES[3], CASES[6]])
def test_a_matrix_for_each_head_matches_its_twin_with_the_same_bits_in_any_batch(isa, case):
    rng, shape = np.random.default_rng(2), (NUM_EXPERTS, case.inner_width, case.width)
    matrices = Matrices(case, "heads", *shape[1:], rng)
    rows = normal(rng, case.num_tokens, NUM_EXPERTS * case.width)
    node = schema.head_matmul("rows", matrices.stored, "y", shape)
    run = load(node, {"rows": rows}, matrices.constants, isa=isa)
    heads = enumerate(np.hsplit(rows, NUM_EXPERTS))
    expected = np.hstack([matrices.multiply(x, head, INSTRUCTION_SETS[isa]) for head, x in heads])
    [whole] = run(rows=rows)
    errors = np.abs(whole - expected).max(axis=1)
    assert np.quantile(errors, 0.8) < 1e-4 and errors.max() < 0.02
    for count in range(9):
        np.testing.assert_array_equal(
            run(rows=rows[count : 2 * count])[0], whole[count : 2 * count]
        )


@pytest.mark.parametrize("case", [CASES[0], CASES[3]])
def test_an_expert_that_is_not_chosen_is_not_computed(case):
    mixture = Mixture(case)
    expected = mixture.load()()
    for constants in (mixture.up.constants, mixture.down.constants):
        list(constants.values())[-1][0] = np.inf
    np.testing.assert_array_equal(mixture.load()(), expected)


@pytest.mark.parametrize("case", [CASES[1], CASES[4]])
def test_bad_choices_and_shapes_are_refused(case):
    mixture = Mixture(case)
    run, good = mixture.load(), dict(mixture.feeds)
    faults = [
        ("ids", good["ids"] + 1, "there is no expert 6"),
        ("ids", good["ids"] - 2, "there is no expert -1"),
        ("ids", good["ids"][:, :0], "rows are empty"),
        ("shares", good["shares"][1:], "input 1 must be"),
        ("rows", good["rows"][:, 1:], "input 0 must be"),
    ]
    for name, values, message in faults:
        mixture.feeds = good | {name: values}
        with pytest.raises(InvalidArgument, match=message):
            run()
    mixture.feeds, mixture.up.constants["up.bias"] = good, mixture.up.bias[1:]
    with pytest.raises(InvalidArgument, match="input 3 must have"):
        mixture.load()()
