import os
import subprocess
import sys
from pathlib import Path

import pytest

from despina.convert import SourceSettings, prepare
from despina.convert.cache import cached
from despina.errors import SetupError
from tests.support.forward import Forward
from tests.support.server import wait_for
from tests.support.tiny import tiny_checkpoint

CONVERT = """
import logging, sys
from despina.convert import SourceSettings, prepare
logging.basicConfig(level=logging.INFO, stream=sys.stdout)
print(prepare(sys.argv[1], SourceSettings()).repository)
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DESPINA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def model(tmp_path):
    return tiny_checkpoint(tmp_path / "model")


def convert(model, **settings):
    return prepare(str(model), SourceSettings(**settings))


def data_file(prepared):
    return prepared.manifest.graph_path(prepared.folder).with_name("model.onnx.data")


def start_converting(model, *wrapper, **options):
    command = [*wrapper, sys.executable, "-u", "-c", CONVERT, model]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def test_a_model_is_converted_once_for_each_quantization(model):
    first = convert(model)
    written = data_file(first).stat().st_mtime_ns

    assert convert(model, quantization="int4").repository != first.repository
    assert convert(model) == convert(f"{model}/", quantization="int8") == first
    assert data_file(first).stat().st_mtime_ns == written


def test_new_weights_are_noticed_even_with_the_old_size_and_time(model):
    def answer():
        for file in model.iterdir():
            os.utime(file, ns=(0, 0))
        return Forward(convert(model), threads=1).greedy([50, 60], 8)

    before = answer()
    tiny_checkpoint(model, seed=1)
    assert answer() != before


def test_a_folder_that_keeps_changing_keeps_two_versions(model):
    versions = [convert(tiny_checkpoint(model, seed=seed)).repository for seed in range(4)]
    assert [version.exists() for version in versions] == [False, False, True, True]


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: os.truncate(path, 100)])
def test_a_damaged_entry_is_made_again(model, harm):
    file = data_file(convert(model))
    whole = file.read_bytes()
    harm(file)
    assert data_file(convert(model)).read_bytes() == whole


def test_a_killed_conversion_and_two_at_once_leave_one_good_entry(tmp_path, cache):
    model = tiny_checkpoint(tmp_path / "large", intermediate_size=2**16)
    with start_converting(model) as killed:
        try:
            wait_for(lambda: list(cache.glob("models/*/partial/.work/model.onnx.data")))
        finally:
            killed.kill()
    (home,) = cache.glob("models/*")
    assert [path.name for path in home.iterdir() if path.is_dir()] == ["partial"]

    with start_converting(model) as one, start_converting(model) as other:
        outputs = [process.communicate()[0] for process in (one, other)]

    assert "".join(outputs).count("Converting large") == 1
    prepared = convert(model)
    assert [output.splitlines()[-1] for output in outputs] == [str(prepared.repository)] * 2
    assert [path for path in home.iterdir() if path.is_dir()] == [prepared.repository]
    assert len(Forward(prepared, threads=1).greedy([50], 2)) == 2


def test_a_write_that_fails_halfway_leaves_nothing(model, cache):
    with start_converting(model, "prlimit", "--fsize=100000", stderr=subprocess.STDOUT) as process:
        last_line = process.communicate()[0].splitlines()[-1]

    assert "SetupError" in last_line
    assert "File too large" in last_line
    assert not list(cache.glob("models/*/*/"))


def test_a_full_disk_names_the_cure(cache):
    with pytest.raises(SetupError, match=rf"disk that holds {cache} is full.*DESPINA_CACHE_DIR"):
        cached("model", [], "1", lambda folder: Path("/dev/full").write_bytes(b"weights"))


def test_a_cache_that_cannot_be_made_names_the_cure(model, cache):
    cache.write_text("a file in the way")
    with pytest.raises(SetupError, match=r"Not a directory.*DESPINA_CACHE_DIR"):
        convert(model)


def test_other_users_cannot_reach_a_converted_model_even_in_an_older_cache(model, cache):
    (cache / "models").mkdir(0o755, parents=True)
    assert data_file(convert(model)).is_relative_to(cache / "models")
    assert (cache / "models").stat().st_mode & 0o777 == 0o700
