"""The AMX builds, emulated unless the CPU has AMX, against the twins and the vector builds."""

import ctypes
import errno
import signal
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from despina.kernels import compiler, library
from despina.kernels.library import INSTRUCTION_SETS, WITHOUT_AMX
from tests.kernels import test_attention as attention
from tests.kernels import test_experts as experts
from tests.kernels import test_panels as panels
from tests.kernels.operators import normal
from tests.runners import test_fusion as matmul

HAS_AMX = library.load().despina_cpu_has_amx()
RUNNABLE = [
    name for name, base in WITHOUT_AMX.items() if base in library.supported_instruction_sets()
]
pytestmark = pytest.mark.skipif(not RUNNABLE, reason="AMX is emulated only on x86-64.")
needs_emulation = pytest.mark.skipif(HAS_AMX, reason="A real CPU cannot be made to fail.")


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    built, source = tmp_path_factory.mktemp("c") / "amx.so", Path(__file__).parent / "c/amx.c"
    compiler.build(built, [source], [*compiler.find_compiler(), "-mavx2"], "x86_64")
    emulator = ctypes.CDLL(str(built))
    emulator.start()
    yield emulator
    emulator.stop()
    if not HAS_AMX:
        ctypes.c_bool.in_dll(library.load(), "despina_amx_works").value = False


@pytest.fixture(params=RUNNABLE)
def isa(request, emulator):
    if request.param not in library.supported_instruction_sets():
        assert library.load().despina_check_amx()
    before = count_products(emulator)
    yield INSTRUCTION_SETS.index(request.param)
    assert HAS_AMX or count_products(emulator) > before


def count_products(emulator):
    return ctypes.c_int64.in_dll(emulator, "num_products").value


def without_amx(isa):
    return INSTRUCTION_SETS.index(WITHOUT_AMX[INSTRUCTION_SETS[isa]])


def test_matmuls(isa):
    for case in (case for case in matmul.CASES if case.depth < 1000):
        projection = matmul.Projection(case)
        run, [expected, *_] = projection.fused(isa), projection.fused(without_amx(isa))(np.s_[:])
        panels.assert_close(run(np.s_[:])[0], projection.expected(without_amx(isa)))
        for rows in (np.s_[:], np.s_[3:15], np.s_[3:16], np.s_[5:22]):
            np.testing.assert_array_equal(run(rows)[0], expected[rows], str(case))


def test_published_formats(isa):
    x = normal(np.random.default_rng(1), 40, panels.DEPTH)
    x[:4] = np.tile([(3, 3), (-3, -3), (3, -3), (0, 0)], panels.DEPTH // 2)
    for kind in panels.KEPT_TYPES:
        blocks, weights = panels.matrix(kind)
        found = panels.product(blocks, x, isa)()
        expected = panels.product(blocks, x, without_amx(isa))()
        np.testing.assert_array_equal(found, expected, kind.name)
        if not blocks.form.has_zero_points:
            twin = panels.rounded(x[4:], blocks.form, without_amx(isa)) @ weights.T
            panels.assert_close(found[4:], twin)


@pytest.mark.parametrize("kind", [panels.Type.Q8_0, panels.Type.Q4_K], ids=lambda kind: kind.name)
def test_several_bands_that_each_end_with_a_few_rows(isa, kind):
    blocks, x = panels.matrix(kind, (32, 1024))[0], normal(np.random.default_rng(1), 400, 1024)
    expected = panels.product(blocks, x, without_amx(isa))()
    np.testing.assert_array_equal(panels.product(blocks, x, isa)(), expected)


def test_experts(isa):
    for case in (case for case in experts.CASES if case.width < 1000):
        mixture = experts.Mixture(case)
        expected = mixture.load(isa=without_amx(isa))()
        np.testing.assert_array_equal(mixture.load(isa=isa)(), expected, str(case))


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "int8", "rotary": 32},
        {"size": 72, "window": 70, "sinks": True},
        {"size": 16, "latent": 96, "packed": False},
    ],
    ids=str,
)
def test_attention(isa, options):
    layer = attention.Layer(3, 1, **{"dtype": "float16", "integer": True, "isa": isa} | options)
    tiles, vectors = (attention.Attention(replace(layer, isa=i)) for i in (isa, without_amx(isa)))
    for spans in [(0, 0, 137), (1, 0, 5)], [(0, 137, 150), (1, 5, 12)], [(0, 150, 151)]:
        np.testing.assert_array_equal(found := tiles.run(*spans), vectors.run(*spans))
        twin = np.concatenate([tiles.expected(*span) for span in spans])
        np.testing.assert_allclose(found, twin, atol=2e-3 * np.abs(twin).max())


def test_few_rows_stay_on_vectors(isa, emulator):
    run, before = matmul.Projection(matmul.Case()).fused(isa), count_products(emulator)
    run(np.s_[:12])
    assert count_products(emulator) == before
    run(np.s_[:13])


def enable_amx(refusal=0):
    check = library.load().despina_check_amx
    library.enable_amx(
        SimpleNamespace(despina_request_amx=lambda: refusal, despina_check_amx=check)
    )
    return INSTRUCTION_SETS[library.chosen_isa()]


@needs_emulation
def test_amx_steps_aside_if_it_is_wrong_or_faults_or_is_refused(emulator, caplog, monkeypatch):
    monkeypatch.delenv("DESPINA_ISA", raising=False)
    error = ctypes.c_int32.in_dll(emulator, "added_error")
    assert enable_amx() == RUNNABLE[0] and not caplog.text
    error.value = 1
    assert enable_amx() not in WITHOUT_AMX
    error.value = 0
    ctypes.CDLL(None).signal(signal.SIGILL, None)  # Nor should pytest report the fault.
    assert enable_amx() not in WITHOUT_AMX
    emulator.start()
    assert enable_amx(errno.EPERM) not in WITHOUT_AMX
    assert [line.split("because ")[1] for line in caplog.messages] == [
        *["it failed a check against the vnni kernels."] * 2,
        "Linux refuses it: Operation not permitted.",
    ]
    with pytest.raises(Exception, match="this CPU lacks"):
        matmul.Projection(matmul.Case()).fused(INSTRUCTION_SETS.index(RUNNABLE[0]))(np.s_[:])
