from dataclasses import dataclass, replace
from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest

from despina.kernels import schema
from despina.runners.paged.pool import KV_DTYPES, lay_out_pool
from tests.kernels.operators import BUILDS, normal, run_node

MODES = [(dtype, False) for dtype in KV_DTYPES] + [(dtype, True) for dtype in list(KV_DTYPES)[1:]]
SCALED_TYPES = {
    "float16": (16384, np.float16),
    "int8": (127, None),
    "fp8_e4m3": (448, ml_dtypes.float8_e4m3fn),
    "fp8_e5m2": (14336, ml_dtypes.float8_e5m2),
}


@dataclass(frozen=True)
class Layer:
    heads: int = 6
    kv_heads: int = 2
    size: int = 64
    rotary: int = 0
    interleaved: bool = False
    window: int | None = None
    softcap: float | None = None
    norm: bool = False
    sinks: bool = False
    packed: bool = True
    block_size: int = 16
    dtype: str = "float32"
    integer: bool = False
    isa: int = BUILDS[-1]
    threads: int = 2
    length: int = 300
    latent: int | None = None
    sequences: int = 3


class Attention:
    """Random sequences, and a pool of NaNs whose blocks they hold in shuffled order."""

    def __init__(self, layer):
        self.layer = layer
        rng = np.random.default_rng(0)
        tokens = layer.sequences, layer.length
        self.qkv = normal(rng, *tokens, layer.heads + 2 * layer.kv_heads, layer.size)
        self.norms = 1 + normal(rng, 3, layer.size) / 4
        self.sinks = 3 * normal(rng, layer.heads)
        angles = normal(rng, layer.length, layer.rotary)
        if layer.latent:  # Far from the keys in size, as in real models.
            self.latents = normal(rng, *tokens, layer.kv_heads, layer.latent) / 64
            self.latent_queries = normal(rng, *tokens, layer.heads, layer.latent) * 16
        self.cos, self.sin = np.cos(angles), np.sin(angles)
        self.node = schema.paged_attention(
            "qkv" if layer.packed else ("q", "k", "v"),
            "out",
            num_heads=layer.heads,
            num_kv_heads=layer.kv_heads,
            head_size=layer.size,
            rotary=("cos", "sin") if layer.rotary else None,
            rotary_interleaved=layer.interleaved,
            window=layer.window,
            softcap=layer.softcap,
            head_norms=("q_norm", "k_norm", "v_norm") if layer.norm else ("", "", ""),
            sinks="sinks" if layer.sinks else "",
            latent_queries="latent_q",
            latent_size=layer.latent,
        )
        [(_, block_bytes)] = lay_out_pool(
            [self.node],
            kv_dtype=layer.dtype,
            block_size=layer.block_size,
            integer_math=layer.integer,
            isa=layer.isa,
            threads=layer.threads,
        )
        num_blocks = layer.sequences * -(-layer.length // layer.block_size)
        self.pool = np.full((num_blocks, block_bytes), 0xFF, np.uint8)
        self.tables = rng.permutation(num_blocks).astype(np.int32).reshape(layer.sequences, -1)

    def split(self, qkv):
        return np.split(qkv, [self.layer.heads, self.layer.heads + self.layer.kv_heads], axis=1)

    def feeds(self, spans):
        """Each span is (sequence, start, end)."""

        def join(rows):
            return np.concatenate([rows[sequence, start:end] for sequence, start, end in spans])

        qkv = join(self.qkv)
        positions = np.concatenate([np.arange(start, end) for _, start, end in spans])
        rows = dict(zip(("qkv", "q", "k", "v"), (qkv, *self.split(qkv)), strict=True))
        if self.layer.latent:
            rows |= {"v": join(self.latents), "latent_q": join(self.latent_queries)}
        feeds = {name: value.reshape(len(qkv), -1) for name, value in rows.items()} | {
            "cos": self.cos[positions],
            "sin": self.sin[positions],
            "q_norm": self.norms[0],
            "k_norm": self.norms[1],
            "v_norm": self.norms[2],
            "sinks": self.sinks,
            "kv_pool": self.pool,
            "positions": positions,
            "sequence_starts": np.cumsum([0, *(e - s for _, s, e in spans)], dtype=np.int32),
            "block_tables": self.tables[[sequence for sequence, _, _ in spans]],
        }
        return {name: feeds[name] for name in self.node.input if name}

    def run(self, *spans):
        return run_node(self.node, self.feeds(spans), min(self.layer.threads, 3))[0]

    def expected(self, sequence, start, end):
        """The NumPy twin."""
        layer = self.layer
        q, k, v = self.split(self.qkv[sequence, :end])
        v = self.latents[sequence, :end] if layer.latent else v
        q, k = self.norm_and_rotate(q, self.norms[0]), self.norm_and_rotate(k, self.norms[1])
        k, v = (
            np.repeat(as_stored(x, layer.dtype), layer.heads // layer.kv_heads, 1).swapaxes(0, 1)
            for x in (k, self.norm(v, self.norms[2]))
        )
        if layer.latent:
            q, k = np.dstack([q, self.latent_queries[sequence, :end]]), np.dstack([k, v])
        scores = q[start:].swapaxes(0, 1) @ k.swapaxes(1, 2) / np.sqrt(layer.size)
        if layer.softcap:
            scores = layer.softcap * np.tanh(scores / layer.softcap)
        age = np.arange(start, end)[:, None] - np.arange(end)
        weights = np.exp(scores) * ((age >= 0) & (age < (layer.window or end)))
        sunk = np.exp(self.sinks)[:, None, None] if layer.sinks else 0
        mixed = weights @ v / (weights.sum(-1, keepdims=True) + sunk)
        return mixed.swapaxes(0, 1).reshape(end - start, -1)

    def norm(self, x, weight):
        rms = np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
        return x / rms * weight if self.layer.norm else x

    def norm_and_rotate(self, x, weight):
        n, x = self.layer.rotary, self.norm(x, weight)
        a, b = (
            np.s_[0 : 2 * n : 2, 1 : 2 * n : 2] if self.layer.interleaved else np.s_[:n, n : 2 * n]
        )
        cos, sin = self.cos[: len(x), None], self.sin[: len(x), None]
        turned = x.copy()
        turned[..., a] = x[..., a] * cos - x[..., b] * sin
        turned[..., b] = x[..., b] * cos + x[..., a] * sin
        return turned


def as_stored(x, dtype):
    if dtype == "float32":
        return x
    largest, narrow = SCALED_TYPES[dtype]
    factor = np.float32(largest) / np.abs(x).max(-1, keepdims=True)
    rounded = (x * factor).astype(narrow).astype(np.float32) if narrow else np.rint(x * factor)
    return rounded / factor


def assert_matches_twin(layer):
    attention = Attention(layer)
    # The values of an integer query share a fixed number of steps, so wide heads are coarser.
    tolerance = 1.5e-3 * max(1, layer.size / 128) if layer.integer else 2e-5
    tolerance /= 32 if layer.latent else 1
    for spans in [(0, 0, 150), (1, 0, 1), (2, 0, 17)], [(2, 17, 18), (0, 150, 270), (1, 1, 6)]:
        expected = np.concatenate([attention.expected(*span) for span in spans])
        np.testing.assert_allclose(attention.run(*spans), expected, atol=tolerance)


@pytest.mark.parametrize("isa", BUILDS)
@pytest.mark.parametrize(("dtype", "integer"), MODES)
def test_every_pool_dtype_matches_the_twin(isa, dtype, integer):
    assert_matches_twin(Layer(rotary=32, dtype=dtype, integer=integer, isa=isa))


LAYERS = [
    Layer(heads=2, kv_heads=2, size=8, rotary=4),
    Layer(heads=7, kv_heads=1, size=80, rotary=10, packed=False),
    Layer(heads=4, kv_heads=2, size=96, rotary=48, interleaved=True, block_size=48),
    Layer(heads=4, kv_heads=1, size=128, window=40, block_size=256),
    Layer(heads=2, kv_heads=1, size=256, window=131, softcap=1.5),
    Layer(heads=1, kv_heads=1, size=512),
    Layer(heads=5, kv_heads=1, size=38, rotary=19, norm=True),
    Layer(heads=6, kv_heads=3, size=32, window=20, sinks=True),
    Layer(heads=20, kv_heads=1, rotary=32, interleaved=True, packed=False, latent=512),
    Layer(heads=4, kv_heads=2, size=12, rotary=6, packed=False, latent=40),
]


@pytest.mark.parametrize("isa", BUILDS)
@pytest.mark.parametrize("layer", LAYERS)
def test_every_shape_and_option_matches_the_twin(isa, layer):
    assert_matches_twin(replace(layer, isa=isa))
    assert_matches_twin(replace(layer, isa=isa, dtype="float16", integer=True))


@pytest.mark.parametrize("isa", BUILDS)
@pytest.mark.parametrize(("dtype", "integer"), MODES)
@pytest.mark.parametrize("options", [{}, {"window": 70}, {"latent": 80, "packed": False}])
def test_bits_do_not_depend_on_chunks_batch_threads_or_block_size(isa, dtype, integer, options):
    layer = Layer(rotary=32, dtype=dtype, integer=integer, isa=isa, **options)
    whole = Attention(replace(layer, threads=1)).run((0, 0, 300))
    crowded = Attention(replace(layer, threads=3, block_size=32))
    cuts = [0, 1, 2, 37, 127, 128, 129, 255, 260, 299, 300]
    for start, end in pairwise(cuts):
        rows = crowded.run((0, start, end), (1, 0, 5))
        np.testing.assert_array_equal(rows[: end - start], whole[start:end])


@pytest.mark.parametrize("isa", BUILDS)
@pytest.mark.parametrize("integer", [False, True])
@pytest.mark.parametrize("options", [{}, {"window": 520, "sinks": True, "softcap": 3.0}])
def test_a_context_that_threads_divide_gives_the_same_bits(isa, integer, options):
    layer = Layer(3, 1, 16, dtype="float16", integer=integer, isa=isa, length=910, **options)
    attention = Attention(replace(layer, threads=1))
    whole = attention.run((0, 0, 910))
    np.testing.assert_allclose(whole, attention.expected(0, 0, 910), atol=1.5e-3)
    for threads in (2, 64):
        divided = Attention(replace(layer, threads=threads))
        # Two spans cross a chunk's edge, and in one the window's start does.
        for start, end in pairwise([0, 511, 512, 513, 636, 650, 895, 898, 909, 910]):
            np.testing.assert_array_equal(divided.run((0, start, end)), whole[start:end])


@pytest.mark.parametrize("isa", BUILDS)
@pytest.mark.parametrize(("dtype", "integer"), MODES[:2] + MODES[-4:-2])
@pytest.mark.parametrize("window", [5, 70])
def test_blocks_before_the_window_may_be_freed(isa, dtype, integer, window):
    layer = Layer(rotary=32, window=window, dtype=dtype, integer=integer, isa=isa)
    whole, freeing = Attention(layer).run((0, 0, 300)), Attention(layer)
    for start, end in pairwise([0, 90, 156, 157, 230, 299, 300]):
        unseen = freeing.tables[0, : max(0, start + 1 - window) // layer.block_size]
        freeing.pool[unseen[unseen >= 0]] = 0xFF
        unseen[:] = -1
        np.testing.assert_array_equal(freeing.run((0, start, end)), whole[start:end])


@pytest.mark.parametrize("threads", [1, 2, 64])
@pytest.mark.parametrize(
    "options",
    [{}, {"integer": False, "block_size": 48}, {"window": 300}, {"latent": 32, "packed": False}],
)
def test_sequences_that_share_blocks_get_the_same_bits_as_alone(threads, options):
    layer = Layer(6, 2, 16, dtype="float16", integer=True, length=700, sequences=13)
    attention = Attention(replace(layer, threads=threads, **options))
    attention.qkv[:, :, :6] *= 12  # So that some chunks are left out.
    # Each has so many tokens of the one before it, and so many of its own, and then the new ones.
    lengths = [(0, 690, 1), *[(672, 1, 1)] * 4, (672, 20, 3), (384, 0, 1), (384, 300, 2)]
    lengths += [(624, 0, 1), (48, 500, 1), (528, 0, 60), (528, 0, 1), (0, 9, 1)]
    spans = []
    for sequence, (shared, own, new) in enumerate(lengths):
        blocks = shared // attention.layer.block_size
        attention.tables[sequence, :blocks] = attention.tables[sequence - 1, :blocks]
        if own:
            attention.run((sequence, shared, shared + own))
        spans.append((sequence, shared + own, shared + own + new))
    spans = spans[::2] + spans[1::2]
    alone = np.concatenate([attention.run(span) for span in spans])
    assert np.isfinite(alone).all()
    np.testing.assert_array_equal(attention.run(*spans), alone)


@pytest.mark.parametrize("isa", BUILDS)
@pytest.mark.parametrize("threads", [1, 64])
@pytest.mark.parametrize(
    ("integer", "halvings", "left_out"),
    [(True, 15.9, 0), (True, 16.1, 8), (True, 17.1, 16), (True, 18.1, 19), (False, 18.1, 0)],
)
def test_how_many_negligible_chunks_are_left_out(isa, threads, integer, halvings, left_out):
    layer = Layer(1, 1, 16, dtype="float16", integer=integer, isa=isa, threads=threads)
    attention = Attention(replace(layer, length=20 * 128, sequences=1))
    # The first token has nearly all the weight and no value. The others are alike.
    attention.qkv[0], attention.qkv[0, 0, 1:] = [[1], [0], [1]], [[halvings * np.log(2) / 4], [0]]
    tail = (20 * 128 - 1 - 128 * left_out) * 2**-halvings
    whole, [last] = attention.run((0, 0, 2560)), attention.run((0, 2559, 2560))
    np.testing.assert_allclose(last, tail / (1 + tail), rtol=2e-3)
    np.testing.assert_array_equal(last, whole[-1])


def test_a_latent_is_cached_once_for_all_heads():
    layer = Layer(heads=20, kv_heads=1, packed=False, latent=512, dtype="float16", length=16)
    assert Attention(layer).pool.shape[1] == 16 * (2 * (64 + 512) + 8)


def test_queries_alone_read_what_is_in_the_pool_and_write_nothing():
    attention = Attention(Layer(rotary=32))
    expected, feeds = attention.run((0, 0, 150)), attention.feeds([(0, 0, 150)])
    written = attention.pool.copy()
    [found] = run_node(attention.node, feeds | {"qkv": feeds["qkv"][:, : 6 * 64].copy()})
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(attention.pool, written)


@pytest.mark.parametrize("isa", BUILDS)
@pytest.mark.parametrize("options", [{}, {"latent": 64, "packed": False}])
def test_many_rows_get_one_row_s_bits_at_the_ends_of_int16_s_range(isa, options):
    attention = Attention(Layer(dtype="float16", integer=True, isa=isa, length=171, **options))
    rng = np.random.default_rng(1)
    attention.pool[:] = rng.integers(256, size=attention.pool.shape)
    attention.qkv[:] = np.sign(attention.qkv)
    # With one large value, a query reaches its peak, and a few tokens get all of the weight.
    attention.qkv[..., :6, 5] *= 500
    attention.qkv[0, 1:, 6:9, 5] *= rng.random((170, 1)) < 0.02
    together = attention.run((0, 0, 171))
    for token in range(0, 171, 10):
        np.testing.assert_array_equal(attention.run((0, token, token + 1))[0], together[token])


@pytest.mark.parametrize("isa", BUILDS)
def test_integer_math_does_not_overflow_on_equal_extremes(isa):
    attention = Attention(Layer(size=256, dtype="float16", integer=True, isa=isa))
    attention.qkv[0, ::2], attention.qkv[0, 1::2] = 1, 0.9
    np.testing.assert_allclose(attention.run((0, 0, 200)), attention.expected(0, 0, 200), atol=5e-3)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("block_tables", lambda x: x + 1000, "outside the pool"),
        ("block_tables", lambda x: x * 0 - 1, "outside the pool"),
        ("block_tables", lambda x: x[:, :1], "needs 2 blocks"),
        ("block_tables", lambda x: x[:1], "one row for each sequence"),
        ("positions", lambda x: x - 1, "out of range"),
        ("positions", lambda x: x + 2**40, "out of range"),
        ("positions", lambda x: x * 2, "not consecutive"),
        ("sequence_starts", lambda x: x + 1, "must run from 0"),
        ("sequence_starts", lambda x: x[:0], "one row for each sequence"),
        ("sequence_starts", lambda x: np.int32([0, 99, 23]), "must not decrease"),
        ("kv_pool", lambda x: x[:, :64], "the pool must be"),
        ("qkv", lambda x: x[1:], "queries, keys or values"),
        ("cos", lambda x: x[1:], "cos and sin"),
        ("k_norm", lambda x: x[1:], "norm's weight"),
        ("sinks", lambda x: x[1:], "sinks must be"),
    ],
)
def test_bad_input_is_an_error_that_leaves_the_pool_alone(name, spoil, message):
    attention = Attention(Layer(rotary=32, norm=True, sinks=True))
    feeds = attention.feeds([(0, 0, 20), (1, 0, 3)])
    with pytest.raises(Exception, match=message):
        run_node(attention.node, feeds | {name: spoil(feeds[name])})
    assert (attention.pool == 0xFF).all()


def test_rotary_angles_hold_at_long_contexts():
    positions = np.array([0, 1, 8191, 131071])
    frequencies = (1e4 ** -np.linspace(0, 1, 8)).astype(np.float32)
    node = schema.rotary_angles("frequencies", "cos", "sin", factor=1.25)
    cos, sin = run_node(node, {"positions": positions, "frequencies": frequencies})
    angles = np.outer(positions.astype(np.float32), frequencies).astype(np.float64)
    np.testing.assert_allclose(
        [cos, sin], [1.25 * np.cos(angles), 1.25 * np.sin(angles)], atol=1e-6
    )
