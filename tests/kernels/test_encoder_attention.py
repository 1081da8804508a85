from itertools import pairwise

import numpy as np
import pytest
from onnx import helper

from despina.kernels import encoder_schema
from tests.kernels.operators import BUILDS, normal, run_node

HEADS = 2
#: The last is longer than a span.
STARTS = np.cumsum([0, 1, 17, 0, 6, 64, 530]).astype(np.int32)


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


def attend(feeds, starts, isa=0, window=None, threads=2, head_size=None):
    node = encoder_schema.attention(
        "qkv",
        "attended",
        num_heads=HEADS,
        head_size=head_size or feeds["qkv"].shape[1] // (3 * HEADS),
        rotary=("cos", "sin") if "cos" in feeds else None,
        window=window,
        distance_bias="bias" if "bias" in feeds else "",
    )
    node.attribute.extend(map(helper.make_attribute, ["isa", "threads"], [isa, threads]))
    return run_node(node, feeds | {"sequence_starts": np.array(starts, np.int32)}, threads)[0]


@pytest.mark.parametrize("isa", BUILDS)
@pytest.mark.parametrize(
    ("head_size", "frequencies", "distances", "window"),
    [(32, 0, 0, None), (26, 0, 9, None), (64, 32, 0, 20), (6, 2, 41, 1)],
)
def test_each_sequence_gets_the_twins_result_in_any_company(
    isa, head_size, frequencies, distances, window
):
    rng = np.random.default_rng(0)
    rows = {"qkv": normal(rng, STARTS[-1], 3 * HEADS * head_size)}
    if frequencies:
        angles = 3 * normal(rng, STARTS[-1], frequencies)
        rows |= {"cos": np.cos(angles), "sin": np.sin(angles)}
    shared = {"bias": normal(rng, HEADS, distances)} if distances else {}
    together = attend(rows | shared, STARTS, isa, window)
    for start, end in pairwise(np.unique(STARTS)):
        own = {name: values[start:end] for name, values in rows.items()} | shared
        np.testing.assert_allclose(together[start:end], twin(**own, window=window), atol=1e-5)
        assert (attend(own, [0, end - start], isa, window, threads=1) == together[start:end]).all()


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
