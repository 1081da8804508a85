"""What will not fit is refused before its weights are downloaded."""

import json
import math
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from despina.convert import SourceSettings, estimate, prepare
from despina.convert.identify import identify
from despina.errors import SetupError
from despina.machine import PROGRAMS_BYTES
from despina.runners import open_runner
from despina.settings import DecoderSettings
from despina.sources.locate import open_source
from tests.models.readers.test_gguf import wide_llama
from tests.support.gguf_files import converted
from tests.support.hub import MODEL
from tests.support.tiny import tiny_checkpoint

GB = 10**9
SMALL_FILES = ["config.json", "model.safetensors.index.json"]


@pytest.fixture
def machine(monkeypatch):
    sizes = SimpleNamespace(memory=24 * GB, free=1000 * GB)
    monkeypatch.setattr(estimate, "memory_limit", lambda: sizes.memory)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: sizes)
    return sizes


def hollow(folder, name, size, **config):
    """A model whose weights are a file of this size that takes no room."""
    tiny_checkpoint(folder)
    (folder / "model.safetensors").rename(folder / name)
    os.truncate(folder / name, size)
    stored = json.loads((folder / "config.json").read_text())
    stored |= {"architectures": ["LlamaForCausalLM"], "dtype": None, "torch_dtype": None}
    (folder / "config.json").write_text(json.dumps(stored | config))
    return str(folder)


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


@pytest.mark.parametrize(
    ("name", "size", "config", "needed", "cure"),
    [
        ("model.safetensors", 61, {"dtype": "bfloat16"}, "31.2", "int4, in 17.5 GB"),
        ("model.safetensors", 122, {"dtype": "float32"}, "31.2", "int4, in 17.5 GB"),
        ("model.safetensors", 140, {"torch_dtype": "float16"}, "71.2", "up to 42.1 billion"),
        ("model.safetensors", 40, {"quantization_config": GPTQ}, "42.7", "up to 42.1"),
        ("model.onnx", 32, {}, "32.3", "int8, in 8.4 GB"),
    ],
)
def test_too_little_memory_is_refused_with_what_would_fit(
    machine, tmp_path, name, size, config, needed, cure
):
    model = hollow(tmp_path / "model", name, size * GB, **config)
    with pytest.raises(SetupError, match=f"about {needed} GB of memory.*is 24.0 GB.*{cure}"):
        prepare(model, SourceSettings(), must_fit=True)


MIXTURE = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "dtype": "bfloat16",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


def check_room(model):
    source = open_source(model, SourceSettings())
    with identify(source, SourceSettings()) as identity:
        estimate.check_room(source, identity, "auto", Path(model, "converted"), must_fit=True)


def test_a_mixture_needs_memory_for_only_one_layers_experts(machine, tmp_path, caplog):
    model = hollow(tmp_path, "model.safetensors", 61 * GB, **MIXTURE)
    machine.memory = 2.6 * GB
    check_room(model)
    assert re.search(r"about 31.2 GB of memory.*experts will be read from disk", caplog.text)
    machine.memory = 2.3 * GB
    with pytest.raises(SetupError, match=r"the limit here is 2\.3 GB"):
        check_room(model)


def test_a_gguf_files_experts_are_known_by_their_names(machine, tmp_path, caplog):
    path = converted(tmp_path, "qwen3_moe-plain")
    sizes = {each.name: each.n_elements for each in gguf.GGUFReader(path).tensors}
    held = sum(n for name, n in sizes.items() if "_exps" not in name or "blk.0." in name)
    machine.memory = PROGRAMS_BYTES + 0.99 * held
    with pytest.raises(SetupError, match="despina pull converts it all the same"):
        prepare(str(path), SourceSettings(), must_fit=True)
    machine.memory = PROGRAMS_BYTES + 1.02 * held
    prepare(str(path), SourceSettings(), must_fit=True)
    assert "experts will be read from disk" in caplog.text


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
    check_estimate(quantization, caplog, 0.15)


KINDS = "Q2_K Q3_K Q4_0 Q4_1 Q4_K Q5_0 Q5_1 Q5_K Q6_K Q8_0 MXFP4 IQ4_XS TQ2_0 F16"


@pytest.mark.parametrize(
    ("kind", "quantization"),
    [*((kind, "auto") for kind in KINDS.split()), ("Q6_K", "int4"), ("Q4_K", "none")],
)
def test_the_estimate_goes_by_a_gguf_files_types_and_not_its_name(
    hub, tmp_path, kind, quantization, caplog
):
    caplog.set_level("INFO", "despina")
    hub.files = {"tiny-Q4_0.gguf": wide_llama(tmp_path, lambda _: Type[kind]).read_bytes()}
    check_estimate(quantization, caplog, 0.06)


@pytest.mark.parametrize(
    ("kind", "size", "needed", "cure"),
    [
        (Type.IQ4_XS, 16, "16.5", "up to"),
        (Type.Q8_0, 32, "32.2", "int4, in 16.2 GB"),
        (Type.Q5_K, 21, "21.4", "up to"),
        (Type.Q6_K, 25, "24.9", "int4, in 16.2 GB"),
    ],
)
def test_thirty_billion_weights_are_judged_as_they_will_be_held(
    machine, tmp_path, kind, size, needed, cure
):
    machine.memory = 16.3 * GB
    source, path = gguf.GGUFReader(converted(tmp_path)), tmp_path / "large.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    for key, field in source.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), field.types[0])
    for name in ("token_embd", "blk.0.attn_output"):
        writer.add_tensor_info(f"{name}.weight", (1, 32), np.float32, 128)
    shape = gguf.quant_shape_to_byte_shape((117_187_500, 256), kind)
    writer.add_tensor_info("blk.0.ffn_up.weight", shape, np.uint8, math.prod(shape), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + 512 + math.prod(shape))
    assert round(path.stat().st_size / GB) == size
    with pytest.raises(SetupError, match=f"about {needed} GB of memory.*{cure}"):
        prepare(str(path), SourceSettings(), must_fit=True)


def check_estimate(quantization, caplog, tolerance):
    prepared = prepare(MODEL, SourceSettings(quantization=quantization))

    disk, memory = re.search(r"about (.*) of disk and (.*) of memory", caplog.text).groups()
    data = prepared.manifest.graph_path(prepared.folder).with_name("model.onnx.data")
    runner = open_runner(prepared.folder, prepared.manifest, DecoderSettings(threads=1))
    assert in_bytes(disk) == pytest.approx(data.stat().st_size, rel=tolerance)
    assert in_bytes(memory) == pytest.approx(runner.info.weights_bytes, rel=tolerance)


def in_bytes(size):
    number, unit = size.split()
    return float(number) * {"KB": 1e3, "MB": 1e6}[unit]
