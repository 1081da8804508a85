"""What will not fit is refused before its weights are downloaded."""

import json
import os
import re
import shutil
from types import SimpleNamespace

import pytest

from despina.convert import SourceSettings, estimate, prepare
from despina.errors import SetupError
from despina.machine import PROGRAMS_BYTES
from despina.runners import open_runner
from despina.settings import DecoderSettings
from tests.support.hub import MODEL
from tests.support.tiny import tiny_checkpoint

GB = 10**9
SMALL_FILES = ["model.safetensors.index.json", "config.json"]


@pytest.fixture
def machine(monkeypatch):
    sizes = SimpleNamespace(memory=24 * GB, free=1000 * GB)
    monkeypatch.setattr(estimate, "memory_limit", lambda: sizes.memory)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: sizes)
    return sizes


def hollow(folder, name, size, **config):
    """A model whose weights are a file of this size that takes no room."""
    folder.mkdir()
    (folder / name).write_bytes(b"")
    os.truncate(folder / name, size)
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize(
    ("name", "size", "config", "needed", "cure"),
    [
        ("model.safetensors", 61, {"dtype": "bfloat16"}, "31.2", "int4, in 17.5 GB"),
        ("model.safetensors", 122, {"dtype": "float32"}, "31.2", "int4, in 17.5 GB"),
        ("model.safetensors", 140, {"torch_dtype": "float16"}, "71.2", "up to 42.1 billion"),
        ("model.safetensors", 40, {"quantization_config": {"bits": 4}}, "45.0", "up to 42.1"),
        ("Qwen3-30B-A3B-Q8_0.gguf", 32, {}, "34.2", "int4, in 17.2 GB"),
        ("Llama-3.3-70B-Q4_K_M.gguf", 42, {}, "47.0", "up to 42.1 billion"),
        ("Qwen3-32B-Q5_K_M.gguf", 23, {}, "25.4", "up to 42.1 billion"),
        ("model.onnx", 32, {}, "32.3", "int8, in 8.4 GB"),
    ],
)
def test_too_little_memory_is_refused_with_what_would_fit(
    machine, tmp_path, name, size, config, needed, cure
):
    model = hollow(tmp_path / "model", name, size * GB, **config)
    with pytest.raises(SetupError, match=f"about {needed} GB of memory.*is 24.0 GB.*{cure}"):
        prepare(model, SourceSettings(), must_fit=True)


def test_a_small_container_takes_a_small_model_whatever_lies_beside_it(machine, tmp_path):
    machine.memory = 512 * 2**20
    folder = tiny_checkpoint(tmp_path)
    (folder / "model.fp32.safetensors").touch()
    os.truncate(folder / "model.fp32.safetensors", 4 * GB)
    assert prepare(str(folder), SourceSettings(), must_fit=True).quantization == "int8"


def test_nothing_large_is_downloaded_for_a_refusal_and_pull_only_warns(hub, machine, caplog):
    machine.memory = PROGRAMS_BYTES + 1000
    with pytest.raises(SetupError, match="despina pull converts it all the same"):
        prepare(MODEL, SourceSettings(), must_fit=True)
    assert hub.downloads == SMALL_FILES

    pulled = prepare(MODEL, SourceSettings())
    assert "of memory before any KV cache" in caplog.text
    assert prepare(MODEL, SourceSettings(), must_fit=True) == pulled


def test_the_download_and_the_conversion_must_fit_on_their_disk_together(hub, machine):
    download = sum(len(data) for name, data in hub.files.items() if name.endswith(".safetensors"))
    machine.free = int(1.2 * download)
    with pytest.raises(SetupError, match=r"on the disk that holds.*fits with --quantization int4"):
        prepare(MODEL, SourceSettings())
    assert hub.downloads == SMALL_FILES

    prepare(MODEL, SourceSettings(quantization="int4"))
    machine.free = download // 2
    prepare(MODEL, SourceSettings())  # It has been downloaded by now.


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_the_estimate_is_near_what_the_model_then_takes(hub, tmp_path, quantization, caplog):
    caplog.set_level("INFO", "despina")
    hub.publish(tiny_checkpoint(tmp_path / "wide", intermediate_size=1024))
    prepared = prepare(MODEL, SourceSettings(quantization=quantization))

    disk, memory = re.search(r"about (.*) of disk and (.*) of memory", caplog.text).groups()
    data = prepared.manifest.graph_path(prepared.folder).with_name("model.onnx.data")
    runner = open_runner(prepared.folder, prepared.manifest, DecoderSettings(threads=1))
    assert in_bytes(disk) == pytest.approx(data.stat().st_size, rel=0.15)
    assert in_bytes(memory) == pytest.approx(runner.info.weights_bytes, rel=0.15)


def in_bytes(size):
    number, unit = size.split()
    return float(number) * {"KB": 1e3, "MB": 1e6}[unit]
