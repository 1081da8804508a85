"""Finding and starting Triton, where that goes wrong."""

import shutil
import sys
import sysconfig
import time
import venv
from pathlib import Path
from types import SimpleNamespace

import pytest
from tritonclient.grpc import InferenceServerClient

from despina.convert import SourceSettings, link_model, prepare, write_repository
from despina.convert.templates import complete_config
from despina.errors import SetupError, describe_failure
from despina.settings import DecoderSettings
from despina.supervisor import memory
from despina.supervisor.installation import Installation, check_machine
from despina.supervisor.triton import Triton, TritonError
from tests.support.direct import Direct
from tests.support.ports import triton_on_free_ports
from tests.support.server import wait_for

CONFIG = """
backend: "python"
input [{ name: "in", data_type: TYPE_STRING, dims: [1] }]
output [{ name: "out", data_type: TYPE_STRING, dims: [1] }]
"""


def repository_with(path, **sources):
    for name, source in sources.items():
        (path / name / "1").mkdir(parents=True)
        (path / name / "config.pbtxt").write_text(CONFIG)
        (path / name / "1/model.py").write_text(source)
    return path


def test_only_a_config_that_is_not_marked_whole_is_completed(tmp_path):
    source = """
class TritonPythonModel:
    def auto_complete_config(config): raise ValueError("it was asked")
    def execute(self, requests): pass
"""
    repository = repository_with(tmp_path, ours=source, theirs=source)
    complete_config(repository / "ours")
    with Triton(repository, triton_on_free_ports(), preload=["ours", "theirs"]) as triton:
        assert triton.loaded_models() == ["ours"]
        with pytest.raises(SetupError, match="it was asked"):
            triton.load("theirs")


def test_a_whole_config_is_what_triton_makes_of_the_stored_one(tmp_path, tiny_model):
    stored = write_repository(str(tiny_model), SourceSettings(), tmp_path, "stored")
    link_model(stored, tmp_path, "linked", DecoderSettings())
    names = ["stored", "linked", "stored_logits", "linked_logits"]
    with (
        Triton(tmp_path, settings := triton_on_free_ports(), preload=names),
        InferenceServerClient(f"127.0.0.1:{settings.triton_grpc_port}") as client,
    ):
        configs = [client.get_model_config(name, as_json=True)["config"] for name in names]
    for config in configs:
        del config["name"], config["instance_group"][0]["name"]
        config.pop("parameters", None)
    assert configs[0]["input"] and configs[::2] == configs[1::2]


def test_a_load_that_hangs_meets_a_deadline(tmp_path):
    repository = repository_with(tmp_path, slow="import time; time.sleep(600)")
    with pytest.raises(SetupError, match=r"not ready in 0\.5 seconds\. Raise --load-timeout"):
        Triton(repository, triton_on_free_ports(load_timeout=0.5), preload=["slow"])


@pytest.mark.parametrize(
    "source",
    [
        "raise MemoryError",
        "import os, signal; print('std::bad_alloc', flush=True); os.kill(os.getppid(), 9)",
    ],
)
def test_a_load_that_lacks_memory_says_so(tmp_path, source):
    repository = repository_with(tmp_path, large=source)
    with (
        pytest.raises(SetupError, match=r"not enough memory: .* --quantization int4 .*\.$"),
        Triton(repository, triton_on_free_ports(), preload=["large"]) as triton,
    ):
        triton.load("large")


def test_memory_is_blamed_only_after_the_kernel_has_killed_for_it(tmp_path, monkeypatch):
    vmstat = tmp_path / "vmstat"
    monkeypatch.setattr(memory, "_VMSTAT", vmstat)
    vmstat.write_text("pgfault 7\noom_kill 2\n")
    watch = memory.MemoryWatch()
    assert watch.explain("It was killed") == "It was killed."
    vmstat.write_text("pgfault 7\noom_kill 3\n")
    assert watch.explain("It was killed").startswith("It was killed. There is not enough memory")


def test_a_named_triton_gives_a_models_failure_without_its_traceback(tmp_path, caplog):
    link = tmp_path / "my triton"
    link.symlink_to(Installation.find(None).server)
    repository = repository_with(tmp_path / "my models", bad="import missing_module")
    triton = Triton(repository, triton_on_free_ports(tritonserver=link), preload=["bad"])
    try:
        with pytest.raises(SetupError, match=r"^Triton could not load bad: .*'missing_module'\.$"):
            triton.load("bad")
    finally:
        triton.kill()
    assert caplog.messages == []


def test_a_start_that_aborts_on_tritons_own_lock_is_tried_again(tmp_path):
    first_time = f"""
import os, pathlib
if not (seen := pathlib.Path({str(tmp_path / "seen")!r})).exists():
    seen.touch()
    os.write(2, b"  what():  boost::interprocess::lock_exception\\n")
    os.kill(os.getppid(), 9)
    os._exit(1)
raise ValueError("the second time")
"""
    repository = repository_with(tmp_path / "models", racing=first_time)
    with (
        Triton(repository, triton_on_free_ports(), preload=["racing"]) as triton,
        pytest.raises(SetupError, match="the second time"),
    ):
        triton.load("racing")


@pytest.mark.parametrize(
    ("server", "message"), [("/nowhere", "is not a program"), ("/bin/true", "no Python backend")]
)
def test_something_else_in_place_of_triton(server, message):
    with pytest.raises(SetupError, match=message):
        Installation.find(Path(server))


def test_numpy_2_is_refused_for_the_embedded_triton(tmp_path, monkeypatch):
    (tmp_path / "numpy-2.1.0.dist-info").mkdir()
    (tmp_path / "numpy-2.1.0.dist-info/METADATA").write_text("Name: numpy\nVersion: 2.1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SetupError, match=r"NumPy 2\.1\.0 is installed\. Run pip install 'numpy<2'"):
        Installation.find(None)


def test_a_python_without_its_shared_library(tmp_path, monkeypatch):
    monkeypatch.setitem(sysconfig.get_config_vars(), "LIBDIR", str(tmp_path))
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))
    with pytest.raises(SetupError, match=r"libpython3\.1.\.so.* --enable-shared"):
        Installation.find(None)


def test_an_installation_that_tritons_python_cannot_see(tmp_path, monkeypatch):
    venv.create(tmp_path, symlinks=True)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bin/python"))
    with pytest.raises(SetupError, match="virtual environment"):
        Installation.find(None)


def test_too_little_shared_memory(monkeypatch):
    nearly_full = shutil.disk_usage("/dev/shm")._replace(free=2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    with pytest.raises(SetupError, match=r"only 1 MiB free.* shm_size"):
        check_machine(triton_on_free_ports())


def test_a_full_disk_is_told_with_its_cure():
    with pytest.raises(OSError) as failure:
        Path("/dev/full").write_text("weights")
    assert "Free some space, or point DESPINA_CACHE_DIR" in describe_failure(failure.value)


def test_a_status_counts_direct_calls_and_is_no_inference(tiny_model):
    prepared = prepare(str(tiny_model), SourceSettings())
    settings = triton_on_free_ports()
    with Triton(prepared.folder.parents[1], settings, preload=["tiny"]) as triton:
        tiny = Direct(SimpleNamespace(grpc_address=settings.grpc_address), "tiny")
        assert triton.status("tiny").idle_seconds > 0
        options = {"max_tokens": 2000, "n": 32, "ignore_eos": True}
        with tiny.open(options, text_input="a", stream=True) as responses:
            next(responses)
            busy, before_its_end = triton.status("tiny"), time.monotonic()
        assert (busy.healthy, busy.num_running, busy.idle_seconds) == (True, 1, 0)
        wait_for(lambda: triton.status("tiny").idle_seconds)
        assert triton.status("tiny").idle_seconds < time.monotonic() - before_its_end
        with InferenceServerClient(settings.grpc_address) as client:
            assert client.get_inference_statistics("tiny").model_stats[0].inference_count == 1
        with pytest.raises(TritonError, match="has no process"):
            triton.status("absent")
