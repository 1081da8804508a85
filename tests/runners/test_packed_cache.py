import os
import shutil
from collections import namedtuple

import numpy as np
import pytest

from despina.convert import SourceSettings, prepare
from despina.runners import packed_store
from despina.runners.paged import packed_cache, packing
from tests.support.forward import Forward
from tests.support.tiny import tiny_checkpoint


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DESPINA_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def model(tmp_path):
    return converted(tmp_path / "model")


def converted(folder, **changes):
    return prepare(str(tiny_checkpoint(folder, **changes)), SourceSettings())


def logits(prepared, **settings):
    return Forward(prepared, threads=1, **settings).run([50, 60, 70]).logits


def data_file(prepared):
    return prepared.manifest.graph_path(prepared.folder).with_name("model.onnx.data")


def flip_a_bit(entry):
    weights = np.memmap(entry / "weights", np.uint8, "r+")
    weights[len(weights) // 3] ^= 4


def move_a_matrix(entry):
    index = packed_store.Index.read(entry)
    index.layouts[1] = (0, *index.layouts[1][1:])
    (entry / "index.json").write_text(index.model_dump_json())


def test_a_second_start_reads_no_stored_weight_and_gives_the_same_bits(model, monkeypatch):
    private = logits(model, packed_cache_size=0)
    assert packed_store.entries() == []
    assert np.array_equal(logits(model), private)

    monkeypatch.delattr(packing, "read_tensor")

    assert np.array_equal(logits(model, max_model_len=100, block_size=32), private)


@pytest.mark.parametrize(
    "harm",
    [
        flip_a_bit,
        move_a_matrix,
        lambda entry: os.truncate(entry / "weights", 1001),
        lambda entry: os.truncate(entry / "weights", 0),
        lambda entry: os.truncate(entry / "index.json", 20),
        lambda entry: (entry / "weights").unlink(),
        lambda entry: entry.rename(entry.with_name("partial")),
    ],
)
def test_a_damaged_entry_is_made_again(model, harm):
    expected = logits(model)
    [entry] = packed_store.entries()
    whole = (entry / "weights").read_bytes()
    harm(entry)

    assert np.array_equal(logits(model), expected)
    assert packed_store.entries() == [entry]
    assert (entry / "weights").read_bytes() == whole


def test_new_stored_weights_are_noticed_even_with_the_old_size_and_time(model, tmp_path):
    other, before = converted(tmp_path / "other", seed=1), logits(model)
    times = data_file(model).stat()
    shutil.copyfile(data_file(other), data_file(model))
    os.utime(data_file(model), ns=(times.st_atime_ns, times.st_mtime_ns))

    after = logits(model)

    assert np.array_equal(after, logits(model, packed_cache_size=0))
    assert not np.array_equal(after, before)


def test_what_another_release_packed_is_packed_again(model, monkeypatch):
    logits(model)
    [entry] = packed_store.entries()
    before = packed_store.Index.read(entry)
    monkeypatch.setattr(packed_cache, "_PACKING_CODE", b"newer")
    logits(model)
    assert packed_store.Index.read(entry).checksum != before.checksum


def test_a_running_model_outlives_its_entry(model):
    running, expected = Forward(model, threads=1), logits(model)
    shutil.rmtree(packed_store.root())
    assert np.array_equal(running.run([50, 60, 70]).logits, expected)


def test_the_least_recently_used_and_the_orphaned_make_room(tmp_path):
    models = [converted(tmp_path / name) for name in "abcd"]
    logits(models[0])
    [first] = packed_store.entries()
    limit = 2.5 * (first / "weights").stat().st_size / 2**30

    def cached_after_starting(number):
        for entry in packed_store.entries():  # File times are coarser than these starts.
            os.utime(entry, (0, entry.stat().st_mtime - 1))
        logits(models[number], packed_cache_size=limit)
        return [n for n, each in enumerate(models) if packed_store.made_from(each.repository)]

    assert [cached_after_starting(number) for number in (1, 0, 2)] == [[0, 1], [0, 1], [0, 2]]
    shutil.rmtree(models[2].repository)
    assert cached_after_starting(3) == [0, 3]


@pytest.mark.parametrize("reason", ["larger than --packed-cache-size", "too full", "File exists"])
def test_a_model_that_cannot_be_cached_is_served_from_memory(model, reason, monkeypatch, caplog):
    settings = {"packed_cache_size": 1e-6} if "larger" in reason else {}
    if "full" in reason:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(2**30))
    if "exists" in reason:
        (root := packed_store.root()).rmdir()
        root.write_text("in the way")

    assert np.array_equal(logits(model, **settings), logits(model, packed_cache_size=0))
    assert reason in caplog.text
    assert packed_store.entries() == []
