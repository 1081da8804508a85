from itertools import pairwise

import numpy as np
import pytest

from despina.convert import SourceSettings, prepare
from despina.errors import SetupError
from despina.kernels.library import supported_instruction_sets
from despina.protocol.step import Span, StepPlan
from despina.runners import open_runner
from despina.runners.stored import data_file
from despina.settings import DecoderSettings

IDS = np.random.default_rng(0).integers(3, 250, 150).tolist()
TABLE = [list(range(10))]


def load(checkpoint, quantization="int8", **settings):
    model = prepare(str(checkpoint), SourceSettings(quantization=quantization))
    return open_runner(model.folder, model.manifest, DecoderSettings(**settings))


def run(runner, *spans):
    return runner.run(StepPlan(spans)).logits


@pytest.mark.parametrize("isa", supported_instruction_sets())
@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_logits_do_not_depend_on_chunks_batch_or_threads(
    tiny_model, monkeypatch, isa, quantization
):
    monkeypatch.setenv("DESPINA_ISA", isa)
    whole = run(load(tiny_model, quantization, threads=1), Span(IDS, 0, TABLE, len(IDS)))
    runner = load(tiny_model, quantization, threads=2)
    for start, end in pairwise([0, 1, 14, 127, 129, 149, 150]):
        other = [Span(IDS[:5], 0, [[20]], 0)] * (start % 2)
        found = run(runner, *other, Span(IDS[start:end], start, TABLE, 1))
        np.testing.assert_array_equal(found[0], whole[end - 1])


def test_a_copied_block_continues_like_its_source(tiny_model):
    runner = load(tiny_model)
    assert run(runner, Span(IDS[:9], 0, [[0]], 0)).shape == (0, runner.info.num_logits)
    runner.kv.copy_block(0, 0, 7)
    source, copy, blank = run(runner, *(Span(IDS[9:10], 9, [[block]], 1) for block in (0, 7, 8)))
    np.testing.assert_array_equal(source, copy)
    assert not np.array_equal(source, blank)


@pytest.mark.parametrize(
    ("dtype", "head_bytes"), [("auto", 68), ("float32", 132), ("int8", 36), ("fp8_e5m2", 36)]
)
def test_the_pool_fits_its_budget(tiny_model, dtype, head_bytes):
    kv = load(tiny_model, kv_cache_dtype=dtype, kv_cache_memory_bytes=10**6, block_size=32).kv
    layers, kv_heads = 2, 2
    assert kv.layout.block_bytes == layers * kv_heads * 2 * 32 * head_bytes
    assert len(kv.pools[0]) == 10**6 // kv.layout.block_bytes


def test_a_budget_under_one_block_is_refused(tiny_model):
    with pytest.raises(SetupError, match="Raise --kv-cache-memory-bytes"):
        load(tiny_model, kv_cache_memory_bytes=100)


def test_an_unknown_instruction_set_is_refused(tiny_model, monkeypatch):
    monkeypatch.setenv("DESPINA_ISA", "mmx")
    with pytest.raises(SetupError, match="runs only portable"):
        load(tiny_model)


@pytest.mark.parametrize("location", ["../weights", "/weights"])
def test_weights_outside_the_graphs_folder_are_refused(tmp_path, location):
    with pytest.raises(SetupError, match="outside its own folder"):
        data_file(tmp_path / "model.onnx", location)
