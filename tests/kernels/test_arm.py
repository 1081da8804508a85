"""The Arm builds, cross-compiled and run under qemu, against the same twins as the others."""

from functools import partial

import onnxruntime
import pytest

from despina.kernels.library import INSTRUCTION_SETS
from tests.kernels import test_attention as attention
from tests.kernels import test_encoder_attention as encoder
from tests.kernels import test_experts as experts
from tests.kernels import test_panels as panels
from tests.kernels import test_recurrent as recurrent
from tests.kernels.emulator import EmulatedSession, Emulator, build_host
from tests.runners import test_fusion as matmul

#: Each build runs on a CPU that lacks the next one's instructions.
CPUS = {"portable": "cortex-a72", "sdot": "neoverse-n1", "smmla": "max"}
#: Only the matmul differs between the builds.
each_build = pytest.mark.parametrize("isa", CPUS, indirect=True)


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return build_host(tmp_path_factory.mktemp("arm"))


@pytest.fixture
def isa(request, host, monkeypatch):
    build = getattr(request, "param", "portable")
    with Emulator(host, CPUS[build]) as emulator:
        monkeypatch.setattr(onnxruntime, "InferenceSession", partial(EmulatedSession, emulator))
        assert emulator.instruction_sets[-1] == build
        yield INSTRUCTION_SETS.index(build)


@pytest.mark.parametrize("isa", ["sdot"], indirect=True)
def test_a_build_that_the_cpu_lacks_is_refused(isa):
    run = matmul.Projection(matmul.Case()).fused(INSTRUCTION_SETS.index("smmla"))
    with pytest.raises(RuntimeError, match="this CPU lacks"):
        run(slice(1))


@each_build
def test_matmuls(isa):
    for case in (case for case in matmul.CASES if case.depth < 1000):
        matmul.test_matches_the_twin(isa, case)
        matmul.test_a_row_has_the_same_bits_in_any_batch(isa, case)
    for bits in (4, 5, 6, 8):
        matmul.test_extreme_values_neither_saturate_nor_divide_by_zero(isa, bits, (-3, -3))


@each_build
def test_published_formats(isa):
    for kind in panels.KEPT_TYPES:
        panels.test_a_product_matches_its_twin_with_the_same_bits_in_any_batch(isa, kind)
        panels.test_the_largest_levels_steps_and_values_do_not_saturate(isa, kind)


@each_build
def test_experts(isa):
    experts.test_the_router_matches_its_twin_with_the_same_bits_in_any_batch(
        isa, *experts.ROUTERS[-1]
    )
    for case in (case for case in experts.CASES if case.width < 100):
        experts.test_the_experts_match_their_twin_with_the_same_bits_in_any_batch(isa, case)


@pytest.mark.parametrize(("dtype", "integer"), attention.MODES)
def test_attention_with_each_pool_dtype(isa, dtype, integer):
    layer = attention.Layer(2, 1, 24, rotary=8, dtype=dtype, integer=integer, isa=isa)
    attention.assert_matches_twin(layer)


@pytest.mark.parametrize("integer", [False, True])
def test_attention_in_any_batch(isa, integer):
    options = {"window": 520, "sinks": True}
    attention.test_a_context_that_threads_divide_gives_the_same_bits(isa, integer, options)


@pytest.mark.parametrize(("integer", "tolerance"), encoder.TOLERANCES)
def test_encoder_attention(isa, integer, tolerance):
    encoder.test_each_sequence_gets_the_twins_result_in_any_company(
        isa, 6, 2, 41, 1, integer, tolerance
    )


@pytest.mark.parametrize("name", ["gated conv", "odd delta", "odd mamba2"])
def test_recurrent_layers(isa, name):
    recurrent.test_matches_its_twin(recurrent.CASES[name], isa)
    recurrent.test_chunks_neighbours_and_threads_change_no_bit(recurrent.CASES[name], isa)
