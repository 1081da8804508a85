"""KV on disk: a prompt that was computed once is read back, with the same bits."""

import shutil
import threading

import pytest
from safetensors.numpy import load_file, save_file

from despina.errors import SetupError
from despina.serving.kv_offload.store import DiskStore
from tests.support.in_process import InProcess, prompt_of

PROMPT = prompt_of(0, 300)


@pytest.fixture
def serve(tiny_model, tmp_path):
    def serve(checkpoint=tiny_model, **settings):
        offloading = {"kv_offloading_size": 1, "kv_offloading_dir": str(tmp_path / "kv")}
        return InProcess(checkpoint, **offloading | settings)

    return serve


def ask_once(decoder, **options):
    with decoder:
        answer, statistics = decoder.generate(PROMPT, **options)
    return answer, statistics.cached_tokens


def test_a_prompt_outlives_a_restart(serve):
    answer, cached = ask_once(serve())
    assert cached == 0
    assert ask_once(serve(threads=2, max_num_seqs=3)) == (answer, 288)
    assert ask_once(serve(), cache_salt="another user") == (answer, 0)


def test_evicted_blocks_are_read_back(serve):
    with serve(kv_cache_memory_bytes="256KiB") as decoder:
        answer, _ = decoder.generate(PROMPT)
        for seed in (1, 2):
            decoder.generate(prompt_of(seed, 300))
        assert decoder.generate(PROMPT)[0] == answer
        totals = decoder.status().totals
    assert (totals.prefix_cache_hits, totals.disk_cache_hits) == (0, 288)


@pytest.mark.parametrize("other", [{"kv_cache_dtype": "fp8"}, {"quantization": "none"}], ids=str)
def test_other_settings_find_nothing(serve, other):
    ask_once(serve())
    assert ask_once(serve(**other))[1] == 0


def test_a_model_that_differs_in_one_tokens_embedding_finds_nothing(serve, tiny_model, tmp_path):
    ask_once(serve())
    edited = shutil.copytree(tiny_model, tmp_path / tiny_model.name)
    tensors = load_file(edited / "model.safetensors")
    tensors["model.embed_tokens.weight"][PROMPT[7]] *= 2
    save_file(tensors, edited / "model.safetensors")
    assert ask_once(serve(edited))[1] == 0


def test_damage_costs_one_recompute(serve, tmp_path, caplog):
    answer, _ = ask_once(serve())
    for path in sorted(tmp_path.glob("kv/*/*.kv"))[::4]:
        path.write_bytes(path.read_bytes()[::-1])
    found, cached = ask_once(serve())
    assert found == answer and cached < 288
    assert "is damaged" in caplog.text
    assert ask_once(serve()) == (answer, 288)


def test_a_small_bound_keeps_the_start_of_a_prompt(serve, tmp_path):
    answer, _ = ask_once(serve(kv_offloading_size=100_000 / 2**30))
    assert 50_000 < sum(path.stat().st_size for path in tmp_path.glob("kv/*/*")) <= 100_000
    found, cached = ask_once(serve())
    assert found == answer and 0 < cached < 288


def test_a_folder_that_cannot_be_written_costs_no_request(serve, tmp_path, caplog):
    with serve(kv_cache_memory_bytes="256KiB") as decoder:
        answer, _ = decoder.generate(PROMPT)
        shutil.rmtree(tmp_path / "kv")
        (tmp_path / "kv").touch()
        for seed in (1, 2):
            decoder.generate(prompt_of(seed, 300))
        assert decoder.generate(PROMPT)[0] == answer
    assert caplog.text.count("KV cannot be offloaded") == 1


def test_a_slow_disk_holds_up_no_other_request(serve, monkeypatch):
    answer, _ = ask_once(serve())
    is_free = threading.Event()
    for name in ("read", "write"):
        method = getattr(DiskStore, name)
        monkeypatch.setattr(DiskStore, name, lambda *a, m=method: is_free.wait() and m(*a))
    with serve(kv_cache_memory_bytes="400KiB") as decoder:
        try:
            waiting = decoder.start(PROMPT)
            for seed in range(1, 5):
                decoder.generate(prompt_of(seed, 200))
            assert not waiting.num_deltas
        finally:
            is_free.set()
        assert waiting.result()[0] == answer


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_offloading_size": None}, "needs --kv-offloading-size"),
        ({"enable_prefix_caching": False}, "Leave prefix caching on"),
        ({"kv_offloading_dir": "/dev/null/kv"}, "Give another --kv-offloading-dir"),
    ],
    ids=["no size", "no cache", "no folder"],
)
def test_settings_that_cannot_work_stop_the_load(serve, settings, message):
    with pytest.raises(SetupError, match=message):
        serve(**settings)
