from itertools import pairwise

import numpy as np
import pytest
from onnx import helper

from despina.kernels import encoder_schema
from tests.kernels.operators import BUILDS, normal, run_node

HEADS = 2
#: The last has several spans and chunks.
STARTS = np.cumsum([0, 1, 17, 0, 6, 64, 291]).astype(np.int32)


def twin(qkv, cos=None, sin=None, bias=None, window=None):
    """One sequence."""
    queries, keys, values = qkv.astype(np.float64).reshape(len(qkv), 3, HEADS, -1).swapaxes(0, 1)
    for x in (queries, keys) if cos is not None else ():
        half = cos.shape[1]
        turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * (cos + 1j * sin)[:, None]
        x[..., : 2 * half] = np.concatenate([turned.real, turned.imag], axis=-1)
    scores = np.einsum("qhd,khd->hqk", queries, keys) / queries.shape[-1] ** 0.5
    distances = np.arange(len(qkv)) - np.arange(len(qkv))[:, None]
    if bias is not None:
        scores += bias.take(distances + bias.shape[1] // 2, axis=1, mode="clip")
    weights = np.exp(scores) * (np.abs(distances) <= (window or len(qkv)))
    weights /= weights.sum(axis=-1, keepdims=True)
    return np.einsum("hqk,khd->qhd", weights, values).reshape(len(qkv), -1)


def attend(feeds, starts, isa=0, window=None, threads=2, head_size=None, integer=False):
    node = encoder_schema.attention(
        "qkv",
        "attended",
        num_heads=HEADS,
        head_size=head_size or feeds["qkv"].shape[1] // (3 * HEADS),
        rotary=("cos", "sin") if "cos" in feeds else None,
        window=window,
        distance_bias="bias" if "bias" in feeds else "",
    )
    target = {"isa": isa, "threads": threads, "integer_math": int(integer)}
    node.attribute.extend(helper.make_attribute(*item) for item in target.items())
    return run_node(node, feeds | {"sequence_starts": np.array(starts, np.int32)}, threads)[0]


TOLERANCES = [(False, 1e-5), (True, 3e-3)]


@pytest.mark.parametrize("isa", BUILDS)
@pytest.mark.parametrize(("integer", "tolerance"), TOLERANCES)
@pytest.mark.parametrize(
    ("head_size", "frequencies", "distances", "window"),
    [(32, 0, 0, None), (25, 0, 9, None), (64, 32, 0, 20), (6, 2, 41, 1)],
)
def test_each_sequence_gets_the_twins_result_in_any_company(
    isa, head_size, frequencies, distances, window, integer, tolerance
):
    rng = np.random.default_rng(0)
    rows = {"qkv": normal(rng, STARTS[-1], 3 * HEADS * head_size)}
    if frequencies:
        angles = 3 * normal(rng, STARTS[-1], frequencies)
        rows |= {"cos": np.cos(angles), "sin": np.sin(angles)}
    shared = {"bias": normal(rng, HEADS, distances)} if distances else {}
    together = attend(rows | shared, STARTS, isa, window, integer=integer)
    for start, end in pairwise(np.unique(STARTS)):
        own = {name: values[start:end] for name, values in rows.items()} | shared
        np.testing.assert_allclose(together[start:end], twin(**own, window=window), atol=tolerance)
        alone = attend(own, [0, end - start], isa, window, threads=1, integer=integer)
        assert (alone == together[start:end]).all()


@pytest.mark.parametrize("isa", BUILDS)
@pytest.mark.parametrize("value", [0, -1e-12, 1e6])
def test_integer_math_does_not_overflow_on_equal_extremes(isa, value):
    qkv = np.full((200, 3 * HEADS * 128), value, np.float32)
    attended = attend({"qkv": qkv}, [0, len(qkv)], isa, integer=True)
    np.testing.assert_allclose(attended, value, rtol=1e-5)


@pytest.mark.parametrize(
    ("starts", "shapes"),
    [
        ([0, 5], {}),
        ([1, 4], {}),
        ([0, 9, 4], {}),
        ([0, 4], {"qkv": (4, 47)}),
        ([0, 4], {"bias": (HEADS, 4)}),
        ([0, 4], {"cos": (4, 5), "sin": (4, 5)}),
        ([0, 4], {"cos": (4, 4), "sin": (3, 4)}),
    ],
)
def test_inputs_that_do_not_fit_are_refused(starts, shapes):
    feeds = {name: np.zeros(s, np.float32) for name, s in ({"qkv": (4, 48)} | shapes).items()}
    with pytest.raises(Exception, match=r"must|too many"):
        attend(feeds, starts, head_size=8)
