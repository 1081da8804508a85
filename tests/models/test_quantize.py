import numpy as np
import pytest

from despina.kernels import schema
from despina.models.quantization.calibration import tokens_of_experts
from despina.models.quantization.gptq import Gptq
from despina.models.quantization.rtn import Format, quantize


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def restored(rows, bits, inputs=None):
    """The weights that `MatMulNBits` would read, by its specification."""
    form = Format.choose(bits, rows.shape[1])
    codes, scales = quantize(rows, form) if inputs is None else Gptq(inputs, form)(rows)
    assert np.array_equal(scales, scales.astype(np.float16))
    if form.bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=-1)
    codes = codes.reshape(len(rows), -1)
    values = (codes - np.float32(2 ** (form.bits - 1))) * scales.repeat(form.block_size, axis=1)
    return schema.rotate(values) if form.rotated else values[:, : rows.shape[1]]


def relative_error(approximate, exact):
    return np.linalg.norm(approximate - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("columns", [64, 80, 1152])
def test_weights_come_back_to_within_their_bits(columns):
    rows = normal(0, 24, columns)
    assert relative_error(restored(rows, 8), rows) < 0.01
    assert relative_error(restored(rows, 4), rows) < 0.1
    assert relative_error(restored(rows, 4, normal(1, 4096, columns)), rows) < 0.11


def test_feedback_beats_plain_rounding_on_inputs_it_has_not_seen():
    rows = normal(0, 32, 256)
    inputs = normal(1, 2048, 16) @ normal(2, 16, 256) + normal(3, 2048, 256)
    seen, unseen = inputs[:1024], inputs[1024:]

    plain, ours = restored(rows, 4), restored(rows, 4, seen)

    exact = unseen @ rows.T
    assert relative_error(unseen @ ours.T, exact) < 0.5 * relative_error(unseen @ plain.T, exact)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("inputs", [0, 1e-20, 1, 1e6])
def test_zero_rows_and_degenerate_inputs_stay_finite(inputs):
    rows = normal(0, 3, 64) * np.array([[0], [1e-30], [1]], np.float32)
    samples = np.full((8, 64), inputs, np.float32)
    for values in (restored(rows, 8), restored(rows, 4), restored(rows, 4, samples)):
        assert not values[:2].any()
        assert relative_error(values[2], rows[2]) < 0.2


@pytest.mark.parametrize("num_reached", [0, 3, 1000])
def test_an_expert_is_rounded_well_however_few_tokens_reached_it(num_reached):
    rows = normal(0, 32, 512)
    inputs = normal(1, 6000, 16) @ normal(2, 16, 512) + normal(3, 6000, 512)
    seen, unseen = inputs[:4000], inputs[4000:]
    ids = (np.arange(len(seen)) >= num_reached).astype(np.int32)[:, None]

    tokens, importance = next(tokens_of_experts(np.ones(ids.shape, np.float32), ids, 2))

    assert set(range(num_reached)) <= set(tokens)
    plain, ours = restored(rows, 4), restored(rows, 4, seen[tokens] * importance)
    exact = unseen @ rows.T
    assert relative_error(unseen @ ours.T, exact) < 0.6 * relative_error(unseen @ plain.T, exact)
