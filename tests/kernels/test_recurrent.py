"""The convolution and the two scans, against their NumPy twins."""

from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from despina.kernels import schema
from despina.protocol.step import LOGGED, MAX_LOGGED
from despina.runners.memory import reserve
from despina.runners.paged.pool import groups_of
from despina.settings import DecoderSettings
from tests.kernels.operators import BUILDS, normal, run_node, sigmoid, silu

NUM_SLOTS, OFFSET, GUARD, EPSILON = 12, 128, 0xFF, 1e-5


def rms_norm(rows):
    return rows / np.sqrt((rows**2).mean(-1, keepdims=True) + EPSILON)


def conv_twin(rows, weight, bias, *, channels, first_column, gated):
    x = rows[:, first_column:][:, :channels]
    if gated:
        b, c, x = np.split(rows, 3, axis=1)
        x = b * x
    padded = np.pad(x, ((len(weight) - 1, 0), (0, 0)))
    sums = bias + sum(tap * padded[i : i + len(x)] for i, tap in enumerate(weight))
    return c * sums if gated else silu(sums)


def per_head(shape, *rows):
    """Splits rows of queries or keys, and repeats them for the heads that share them."""
    heads = np.reshape(rows, (len(rows), shape.num_key_heads, -1))
    return heads.repeat(shape.num_heads // shape.num_key_heads, axis=1)


def delta_twin(projected, convolved, decay_rate, step_bias, norm, *, shape):
    state = np.zeros((shape.num_heads, shape.key_size, shape.value_size))
    for row, mixed in zip(projected, convolved, strict=True):
        q, k, v = np.split(mixed, [shape.key_width, 2 * shape.key_width])
        z, b, a = np.split(row[len(mixed) :], [len(v), len(v) + shape.num_heads])
        q, k = (x / np.sqrt((x**2).sum(1, keepdims=True) + 1e-6) for x in per_head(shape, q, k))
        state *= np.exp(-decay_rate * np.logaddexp(0, a + step_bias))[:, None, None]
        error = v.reshape(len(state), -1) - np.einsum("hk,hkv->hv", k, state)
        state += np.einsum("hk,h,hv->hkv", k, sigmoid(b), error)
        read = np.einsum("hk,hkv->hv", q, state) / shape.key_size**0.5
        yield rms_norm(read).ravel() * norm * silu(z)


def mamba2_twin(projected, convolved, decay_rate, step_bias, norm, skip, *, shape, step_limits):
    state = np.zeros((shape.num_heads, shape.key_size, shape.value_size))
    for row, mixed in zip(projected, convolved, strict=True):
        v, k, q = np.split(mixed, [shape.value_width, shape.value_width + shape.key_width])
        z, a, v = row[: len(v)], row[-shape.num_heads :], v.reshape(len(state), -1)
        q, k = per_head(shape, q, k)
        step = np.logaddexp(0, a + step_bias).clip(*step_limits)
        state *= np.exp(-decay_rate * step)[:, None, None]
        state += np.einsum("hk,h,hv->hkv", k, step, v)
        read = (np.einsum("hk,hkv->hv", q, state) + skip[:, None] * v).ravel() * silu(z)
        yield rms_norm(read.reshape(shape.num_key_heads, -1)).ravel() * norm


@dataclass
class Case:
    node: object
    widths: dict
    constants: dict
    twin: object

    def rows(self, seed, num_tokens):
        rng = np.random.default_rng(seed)
        return {name: normal(rng, num_tokens, width) for name, width in self.widths.items()}

    def new_pool(self, misalignment=0):
        """Full of NaNs, with a margin on both sides of each state."""
        [(_, state_bytes)] = groups_of([deepcopy(self.node)], DecoderSettings())
        slot_bytes = 2 * OFFSET + state_bytes
        pool = reserve(NUM_SLOTS * slot_bytes + misalignment)[misalignment:]
        pool[:] = GUARD
        return pool.reshape(NUM_SLOTS, slot_bytes)

    def run(self, pool, spans, isa=BUILDS[-1], threads=2, **replaced):
        """A span is (rows, start, end, source, {position: target}). Returns each one's output."""
        node = helper.make_node(self.node.op_type, self.node.input, ["y"], domain=schema.DOMAIN)
        loaded = {"isa": isa, "threads": threads, "pool_offset": OFFSET}
        node.attribute.extend(self.node.attribute)
        node.attribute.extend(helper.make_attribute(*item) for item in loaded.items())
        starts = np.cumsum([0, *(end - start for _, start, end, _, _ in spans)], dtype=np.int32)
        targets = [kept.get(p, -1) for _, start, end, _, kept in spans for p in range(start, end)]
        feeds = {
            schema.KV_POOL: pool,
            schema.POSITIONS: np.concatenate([np.arange(*span[1:3]) for span in spans]),
            schema.SEQUENCE_STARTS: starts,
            schema.STATE_SOURCES: np.array([span[3] for span in spans], np.int32),
            schema.STATE_TARGETS: np.array(targets, np.int32),
        }
        for name in self.widths:
            feeds[name] = np.concatenate([rows[name][start:end] for rows, start, end, *_ in spans])
        [output] = run_node(node, feeds | self.constants | replaced, threads)
        return np.split(output, starts[1:-1])


def conv_case(channels, taps, first_column=0, gated=False):
    rng = np.random.default_rng(0)
    sizes = {"channels": channels, "first_column": first_column, "gated": gated}
    return Case(
        schema.short_conv("rows", "y", weight="weight", bias="bias", taps=taps, **sizes),
        {"rows": 3 * channels},
        {"weight": normal(rng, taps, channels), "bias": normal(rng, channels)},
        partial(conv_twin, **sizes),
    )


def scan_case(*sizes, step_limits=None):
    rng, shape = np.random.default_rng(0), schema.ScanShape(*sizes)
    constants = {
        "decay_rate": np.geomspace(0.01, 100, shape.num_heads, dtype=np.float32),
        "step_bias": normal(rng, shape.num_heads),
        "norm": normal(rng, shape.value_width),
    }
    width = shape.conv_channels + shape.value_width + shape.num_heads
    if step_limits:
        constants["skip"] = normal(rng, shape.num_heads)
        make, twin = (
            partial(f, step_limits=step_limits) for f in (schema.mamba2_scan, mamba2_twin)
        )
    else:
        make, twin, width = schema.gated_delta_scan, delta_twin, width + shape.num_heads
    names = {name: name for name in constants}
    return Case(
        make("projected", "convolved", "y", shape, epsilon=EPSILON, **names),
        {"projected": width, "convolved": shape.conv_channels},
        constants,
        partial(twin, shape=shape),
    )


CASES = {
    "conv": conv_case(1061, 4, first_column=7),
    "gated conv": conv_case(40, 3, gated=True),
    "delta": scan_case(4, 2, 128, 64),
    "odd delta": scan_case(3, 3, 13, 37),
    "mamba2": scan_case(4, 1, 32, 64, step_limits=(0, np.inf)),
    "odd mamba2": scan_case(6, 2, 9, 80, step_limits=(0.3, 1.5)),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@each_case
@pytest.mark.parametrize("isa", BUILDS)
def test_matches_its_twin(case, isa):
    rows = case.rows(1, 40)
    [output] = case.run(case.new_pool(), [(rows, 0, 40, -1, {39: 0})], isa)
    exact = [values.astype(np.float64) for values in (rows | case.constants).values()]
    np.testing.assert_allclose(output, list(case.twin(*exact)), rtol=1e-4, atol=1e-4)


@each_case
@pytest.mark.parametrize("isa", BUILDS)
def test_chunks_neighbours_and_threads_change_no_bit(case, isa):
    rows, other = case.rows(1, 30), case.rows(2, 30)
    whole_pool, pool = case.new_pool(), case.new_pool(misalignment=4)
    [whole] = case.run(whole_pool, [(rows, 0, 30, -1, {29: 0})], isa, threads=1)
    parts = []
    for step, (start, end) in enumerate(pairwise([0, 1, 2, 4, 17, 18, 30])):
        spans = [
            (other, 0, step + 1, 99, {step: 11}),
            (other, 0, 0, 99, {}),
            (rows, start, end, step - 1, {end - 1: step}),
        ]
        parts.append(case.run(pool, spans, isa, threads=1 + step % 3)[-1])
    np.testing.assert_array_equal(np.concatenate(parts), whole)
    np.testing.assert_array_equal(pool[5], whole_pool[0])


@each_case
def test_a_sequence_goes_on_from_any_kept_token_and_nothing_else_is_written(case):
    rows, pool = case.rows(1, 12), case.new_pool()
    [whole] = case.run(pool, [(rows, 0, 12, -1, {0: 1, 6: 2, 11: 3})])
    before = pool.copy()
    spans = [(rows, 1, 12, 1, {11: 4}), (rows, 7, 12, 2, {11: 5}), (rows, 7, 8, 2, {7: 6})]
    for output, (_, start, end, *_) in zip(case.run(pool, spans), spans, strict=True):
        np.testing.assert_array_equal(output, whole[start:end])
    np.testing.assert_array_equal(pool[:4], before[:4])
    for untouched in (pool[0], pool[7:], pool[:, :OFFSET], pool[:, -OFFSET:]):
        assert (untouched == GUARD).all()


@each_case
@pytest.mark.parametrize("isa", BUILDS)
def test_replaying_part_of_a_log_gives_the_bits_of_stopping_there(case, isa):
    rows, pool = case.rows(1, 14), case.new_pool()
    [whole] = case.run(pool, [(rows, 0, 14, -1, {13: 0})], isa)
    logged = dict.fromkeys(range(3, 10), LOGGED) | {2: 1, 3 + MAX_LOGGED: 2}
    [drafted] = case.run(pool, [(rows, 0, 10, -1, logged)], isa)
    np.testing.assert_array_equal(drafted, whole[:10])

    sources = [*((1, count) for count in range(1 + MAX_LOGGED)), (2, 0), (2, 1), (2, 2)]
    spans = [(rows, 3 + at, 14, source, {13: 3 + at}) for at, source in enumerate(sources)]
    for output, (_, start, *_) in zip(case.run(pool, spans, isa), spans, strict=True):
        np.testing.assert_array_equal(output, whole[start:])
    assert (pool[3:11] == pool[0]).all()
    assert (pool[:, :OFFSET] == GUARD).all() and (pool[:, -OFFSET:] == GUARD).all()


@each_case
def test_a_log_that_would_overflow_is_refused(case):
    end = 2 + MAX_LOGGED
    targets = dict.fromkeys(range(end), LOGGED) | {0: 0}
    with pytest.raises(InvalidArgument, match="no log to go in"):
        case.run(case.new_pool(), [(case.rows(1, end), 0, end, -1, targets)])


def int32(*values):
    return np.array(values, np.int32)


@pytest.mark.parametrize("name", ["gated conv", "odd delta", "odd mamba2"])
@pytest.mark.parametrize(
    ("replaced", "message"),
    [
        ({"state_sources": int32(0, NUM_SLOTS)}, "source 12 is outside"),
        ({"state_sources": int32(0, -1)}, "source -1 is outside"),
        ({"state_sources": int32(0)}, "one state source"),
        ({"state_targets": int32(-1, 1, 2)}, "one state target"),
        ({"state_targets": int32(NUM_SLOTS, 1, -1, 2)}, "target 12 is outside"),
        ({"state_targets": int32(-3, 1, -1, 2)}, "target -3 is outside"),
        ({"state_targets": int32(-1, 1, LOGGED, 2)}, "sequence 1 has no log"),
        ({"state_targets": int32(-1, LOGGED, -1, 2)}, "sequence 0 has no log"),
        ({"state_sources": int32((0, 0), (3, 5))}, "no 5 tokens to replay"),
        ({"state_sources": int32((0, 0), (3, -1))}, "no -1 tokens to replay"),
        ({"state_targets": int32(1, -1, -1, 2)}, "sequence 0 has no state target"),
        ({"state_targets": int32(-1, 3, -1, 2)}, "target 3 is also"),
        ({"state_targets": int32(-1, 2, -1, 2)}, "target 2 is also"),
        ({"sequence_starts": int32(0, 5, 4)}, "must not decrease"),
        ({"sequence_starts": int32(0, 2, 5)}, "must run from 0"),
        ({"positions": np.array([0, 1, -2, -1])}, "out of range"),
        ({"kv_pool": np.zeros((NUM_SLOTS, OFFSET + 64), np.uint8)}, "the pool must be"),
    ],
)
def test_bad_indexes_are_refused_before_anything_is_written(name, replaced, message):
    case = CASES[name]
    rows, pool = case.rows(1, 4), case.new_pool()
    with pytest.raises(InvalidArgument, match=message):
        case.run(pool, [(rows, 0, 2, 0, {1: 1}), (rows, 2, 4, 3, {3: 2})], **replaced)
    assert (pool == GUARD).all()


@each_case
def test_an_input_of_the_wrong_size_is_refused(case):
    rows = case.rows(1, 2)
    for name, values in (rows | case.constants).items():
        with pytest.raises(InvalidArgument, match=r"input \d+ must"):
            case.run(case.new_pool(), [(rows, 0, 2, -1, {1: 0})], **{name: values[1:]})
