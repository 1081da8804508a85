"""Each published format, from a file's bytes through stored panels, against its NumPy twin."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from onnx import helper, numpy_helper

from despina.errors import SetupError
from despina.kernels import schema
from despina.kernels.library import INSTRUCTION_SETS
from despina.models.readers.gguf.block_types import block_format, unpack
from despina.runners.paged.fusion import fuse_matmuls
from despina.runners.session import open_packed_session
from tests.kernels.operators import BUILDS, as_int8, make_model, normal, peak_value, silu
from tests.support.gguf_blocks import KEPT_TYPES, dequantize, random_blocks

SHAPE = COLUMNS, DEPTH = 42, 512
each_type = pytest.mark.parametrize("kind", KEPT_TYPES, ids=lambda kind: kind.name)


@cache
def matrix(kind, shape=SHAPE, seed=0):
    """Its blocks, and its weights."""
    data = random_blocks(kind, shape, seed)
    return unpack(data, kind), dequantize(data, kind).astype(np.float64)


def in_panels(blocks, is_gated=False):
    panels = np.zeros(blocks.form.panels_shape(*blocks.shape), np.uint8)
    return blocks.packed().fill(panels, is_gated).ravel()


def load(nodes, feeds, constants, isa=BUILDS[-1], threads=2, **options):
    model = make_model(nodes, feeds, nodes[-1].output)
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in constants.items())
    weights = fuse_matmuls(model.graph, Path("model.onnx"), isa=isa, threads=threads, **options)
    session = open_packed_session(model, Path("model.onnx"), threads)
    return lambda part=np.s_[:]: session.run(
        None, {name: each[part] for name, each in feeds.items()} | weights
    )[0]


def product(blocks, x, isa=BUILDS[-1], is_gated=False, **options):
    node = schema.panel_matmul("x", "w", "y", blocks.shape, blocks.form, is_gated)
    return load([node], {"x": x}, {"w": in_panels(blocks, is_gated)}, isa, **options)


def rounded(x, form, isa):
    """As the build rounds a row for weights of this format."""
    by_pairs = (
        INSTRUCTION_SETS[isa] in ("avx2", "avx512") and np.ptp(form.levels().astype(int)) > 128
    )
    order = np.arange(form.span).reshape(-1, 2, 2)
    order = (order if form.bits == 8 else order.swapaxes(1, 2)).ravel()
    peak = peak_value(INSTRUCTION_SETS[isa], form.bits, form.table)
    return as_int8(x.reshape(-1, form.span)[:, order], by_pairs, peak)[:, order].reshape(x.shape)


def assert_close(found, expected):
    errors = np.abs(found - expected).max(axis=1) / np.abs(expected).max()
    # A value on the edge between two int8 steps may fall either way, in the odd row.
    assert np.quantile(errors, 0.8) < 1e-5
    assert errors.max() < 1e-2


@pytest.mark.parametrize("isa", BUILDS)
@each_type
def test_a_product_matches_its_twin_with_the_same_bits_in_any_batch(isa, kind):
    blocks, weights = matrix(kind)
    if blocks.form.has_zero_points:  # They are rounded to float16.
        blocks = replace(blocks, offsets=blocks.offsets.astype("f2").astype("f4"))
        weights = blocks.values()
    x = normal(np.random.default_rng(1), 30, DEPTH)
    run = product(blocks, x, isa)
    whole = run()
    assert_close(whole, rounded(x, blocks.form, isa) @ weights.T)
    for count in range(15):
        np.testing.assert_array_equal(run(np.s_[count : 2 * count]), whole[count : 2 * count])


@pytest.mark.parametrize("isa", BUILDS)
@each_type
def test_the_largest_levels_steps_and_values_do_not_saturate(isa, kind):
    blocks = matrix(kind)[0][:4]
    levels, rows = blocks.form.levels(), np.arange(4)[:, None]
    codes = np.where(rows % 2, levels.argmax(), levels.argmin()).repeat(DEPTH, 1)
    offsets = None if blocks.offsets is None else np.zeros_like(blocks.offsets)
    blocks = replace(blocks, codes=codes.astype(np.uint8), offsets=offsets)
    if (steps := matrix(kind)[0].steps) is not None:
        ends = np.where(rows < 2, steps.max(), steps.min())
        blocks = replace(blocks, steps=ends.repeat(steps.shape[1], 1))
    patterns = [(3, 3, 3, 3), (-3, -3, -3, -3), (3, 3, -3, -3), (3, -3, 3, -3), (3, 0, 0, 0)]
    x = np.tile(np.array(patterns, np.float32), (3, DEPTH // 4))
    expected = rounded(x, blocks.form, isa) @ blocks.values().astype(np.float64).T
    run = product(blocks, x, isa)
    # Half of 127 may be rounded either way, which is far less than saturation would cost.
    for rows in (np.s_[:], np.s_[:2]):
        np.testing.assert_allclose(run(rows), expected[rows], rtol=0.02, atol=1e-3)


@each_type
def test_rows_are_looked_up_as_the_file_has_them(kind):
    blocks, weights = matrix(kind)
    ids = np.array([41, 0, 31, 32, 17, 0])
    node = schema.panel_gather("ids", "w", "y", SHAPE, blocks.form)
    found = load([node], {"ids": ids}, {"w": in_panels(blocks)})()
    tolerance = 1e-3 if blocks.form.has_zero_points else 1e-6
    assert np.abs(found - weights[ids]).max() < tolerance * np.abs(weights).max()


@pytest.mark.parametrize("row", [-1, COLUMNS])
def test_a_row_that_is_not_there_is_an_error(row):
    blocks, _ = matrix(Type.Q2_K)
    node = schema.panel_gather("ids", "w", "y", SHAPE, blocks.form)
    with pytest.raises(Exception, match=f"there is no row {row}"):
        load([node], {"ids": np.array([row])}, {"w": in_panels(blocks)})()


@pytest.mark.parametrize("kind", [Type.Q2_K, Type.Q4_K, Type.Q4_0], ids=lambda kind: kind.name)
def test_more_rows_than_share_one_unpacking_get_the_same_bits(kind):
    run = product(matrix(kind)[0], normal(np.random.default_rng(1), 700, DEPTH))
    np.testing.assert_array_equal(run()[185:], run(np.s_[185:]))


def test_a_gate_gives_the_same_whether_or_not_its_panels_are_gated():
    blocks, _ = matrix(Type.Q3_K, (96, 256))
    x, node = normal(np.random.default_rng(1), 5, 256), helper.make_node
    plain = product(blocks, x)()
    np.testing.assert_array_equal(product(blocks, x, is_gated=True)(), plain)
    np.testing.assert_array_equal(product(blocks, x, is_gated=True, in_one_array=True)(), plain)
    assert product(blocks, x, is_gated=True)(np.s_[:0]).shape == (0, 96)
    for is_gated in (False, True):
        nodes = [
            schema.panel_matmul("x", "w", "y", blocks.shape, blocks.form, is_gated),
            node("Add", ["y", "bias"], ["biased"]),
            node("Split", ["biased"], ["gate", "up"], axis=-1, num_outputs=2),
            node("Sigmoid", ["gate"], ["share"]),
            node("Mul", ["gate", "share"], ["active"]),
            node("Mul", ["active", "up"], ["z"]),
        ]
        found = load(nodes, {"x": x}, {"w": in_panels(blocks, is_gated), "bias": x[0, :96]})()
        gate, up = np.hsplit(plain + x[0, :96], 2)
        np.testing.assert_allclose(found, silu(gate) * up, atol=1e-5)


@pytest.mark.parametrize("isa", BUILDS)
@pytest.mark.parametrize("kinds", [(Type.Q2_K, Type.IQ4_XS), (Type.MXFP4, Type.Q3_K)])
def test_experts_match_their_twin_with_the_same_bits_in_any_batch(isa, kinds):
    rng, count, width = np.random.default_rng(1), 3, 256
    ups = [matrix(kinds[0], (2 * width, width), seed) for seed in range(count)]
    downs = [matrix(kinds[1], (width, width), seed) for seed in range(count)]
    ids = np.array([rng.permutation(count)[:2] for _ in range(30)], np.int32)
    feeds = {"rows": normal(rng, 30, width), "shares": normal(rng, 30, 2), "ids": ids}
    up_form, down_form = map(block_format, kinds)
    node = schema.experts(
        *feeds,
        "y",
        up=schema.ExpertMatrices("up", form=up_form),
        down=schema.ExpertMatrices("down", form=down_form),
        num_experts=count,
        width=width,
        inner_width=width,
        activation=schema.Activation("silu_gate"),
    )
    constants = {
        "up": np.concatenate([in_panels(blocks, is_gated=True) for blocks, _ in ups]),
        "down": np.concatenate([in_panels(blocks) for blocks, _ in downs]),
    }
    expected = 0
    for expert, ((_, up), (_, down)) in enumerate(zip(ups, downs, strict=True)):
        gate, partner = np.hsplit(rounded(feeds["rows"], up_form, isa) @ up.T, 2)
        share = (feeds["shares"] * (ids == expert)).sum(1, keepdims=True)
        expected += share * (rounded(silu(gate) * partner, down_form, isa) @ down.T)
    run = load([node], feeds, constants, isa)
    assert_close(whole := run(), expected)
    for count in (1, 2, 5, 13):
        np.testing.assert_array_equal(run(np.s_[count : 2 * count]), whole[count : 2 * count])


def test_panels_that_do_not_fit_their_format_are_refused():
    blocks, _ = matrix(Type.Q4_K)
    x, constants = np.ones((1, DEPTH), np.float32), {"w": in_panels(blocks)}
    with pytest.raises(SetupError, match="do not have the shape"):
        node = schema.panel_matmul("x", "w", "y", (COLUMNS + 32, DEPTH), blocks.form, False)
        load([node], {"x": x}, constants)
    unknown = replace(blocks.form, block_size=16, has_minimums=False, scale_bytes=4)
    with pytest.raises(Exception, match="do not fit together"):
        load([schema.panel_matmul("x", "w", "y", SHAPE, unknown, False)], {"x": x}, constants)()
