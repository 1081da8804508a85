"""Quantised checkpoints, against what each quantiser's own code stored and read back."""

import json
import re
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from despina.convert import SourceSettings, prepare
from despina.errors import SetupError
from despina.models.readers.quantized import read_scheme
from despina.models.readers.safetensors import read_tensors
from despina.models.readers.tensors import read_whole
from despina.sources.source import FolderSource
from tests.models.readers.test_gguf import EIGHT_BITS, distance, logits
from tests.runners import test_adapters
from tests.support.families import CASES, recording, write_random
from tests.support.tiny import tiny_checkpoint

RECORDED = Path(__file__).parents[2] / "data/quantized"
NAMES = sorted(path.stem for path in RECORDED.iterdir())
#: These have the recorded matrix's shape. The rest of each model stays unquantised.
LLAMA_SHAPE = {"num_key_value_heads": 1, "intermediate_size": 32}
MODULES = ("k_proj", "v_proj", "gate_proj", "up_proj", "w1", "w3")


def unpack(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return read_scheme(FolderSource(folder)).unpack(read_tensors(FolderSource(folder)))


def read_recording(name, tmp_path):
    """The config, the module's arrays, the matrix that we read, and the check on that."""
    folder = tmp_path / "recording"
    folder.mkdir(exist_ok=True)
    (file := folder / "model.safetensors").write_bytes(
        (RECORDED / f"{name}.safetensors").read_bytes()
    )
    with safe_open(file, "numpy") as opened:
        config = {"quantization_config": json.loads(opened.metadata()["config"])}
    stored = read_tensors(FolderSource(folder))
    arrays = {key: each.read((each.dtype,)).reshape(each.shape) for key, each in stored.items()}
    return config, arrays, unpack(folder, config)["linear.weight"]


def quantise(folder, name, tmp_path, unpacked=False, edit=dict):
    """Gives every one of `MODULES` the recorded matrix: as it was stored, or as floats."""
    config, arrays, matrix = read_recording(name, tmp_path)
    parts = {key[7:]: each for key, each in arrays.items() if key.startswith("linear.")}
    parts = {"weight": read_whole(matrix)} if unpacked else edit(parts)
    weights = load_file(folder / "model.safetensors")
    for module in [key[:-7] for key in weights if key.split(".")[-2] in MODULES]:
        if weights[f"{module}.weight"].shape == matrix.shape:
            del weights[f"{module}.weight"]
            weights |= {f"{module}.{part}": each.copy() for part, each in parts.items()}
    save_file(weights, folder / "model.safetensors")
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | ({} if unpacked else config)))
    return folder


def llama(tmp_path, name, **options):
    folder = tiny_checkpoint(tmp_path / f"llama-{len(options)}", **LLAMA_SHAPE)
    return quantise(folder, name, tmp_path, **options)


def refusal(folder):
    with pytest.raises(SetupError) as caught:
        prepare(str(folder), SourceSettings())
    return str(caught.value)


@pytest.mark.parametrize("name", NAMES)
def test_a_matrix_is_what_its_quantiser_reads_back(name, tmp_path):
    _, arrays, matrix = read_recording(name, tmp_path)
    assert np.abs(read_whole(matrix) @ arrays["probes"] - arrays["products"]).max() < 1e-5
    if not name.startswith("fp8"):
        assert matrix.form.bits == (8 if "8" in name else 4)
        assert bool(matrix.form.column_order) == name.endswith("act-order")


@pytest.mark.parametrize("name", NAMES)
def test_a_model_answers_as_with_its_weights_unpacked(name, tmp_path):
    folder = llama(tmp_path, name)
    assert (
        distance(logits(folder), logits(llama(tmp_path, name, unpacked=True), "none")) < EIGHT_BITS
    )
    keys = json.loads((folder / "config.json").read_text())["quantization_config"]
    method = keys.get("quant_method") or name.split("-")[0]
    assert prepare(str(folder), SourceSettings()).quantization == method


@pytest.mark.parametrize("name", ["awq", "gptq-4-act-order", "nvfp4-modelopt"])
def test_experts_that_are_stored_one_by_one(name, tmp_path):
    config = CASES["mixtral"].config() | {"intermediate_size": 32}
    shapes = {
        key: [32 if size == 64 and "experts" in key else size for size in shape]
        for key, shape in recording("mixtral")["forms"]["published"]["shapes"].items()
    }
    packed, plain = (
        quantise(write_random(tmp_path / str(unpacked), config, shapes), name, tmp_path, unpacked)
        for unpacked in (False, True)
    )
    assert re.search(r"w1\.(qweight|weight_scale)", str([*read_tensors(FolderSource(packed))]))
    assert distance(logits(packed), logits(plain, "none")) < EIGHT_BITS


def test_fp8_experts_in_one_stack(tmp_path):
    config, arrays, matrix = read_recording("fp8", tmp_path)
    values, scales = arrays["linear.weight"], arrays["linear.weight_scale_inv"]
    stacks = {"up": np.stack([values, values]), "up_scale_inv": np.stack([scales, 2 * scales])}
    save_file(stacks, tmp_path / "model.safetensors")
    [stack] = unpack(tmp_path, config).values()
    expected = read_whole(matrix)
    assert np.array_equal(list(stack.chunks(1)), [[expected], [2 * expected]])


@pytest.mark.parametrize("name", ["awq", "gptq-4", "w4a16"])
def test_a_short_last_group_is_not_taken_for_groups_of_equal_size(name, tmp_path):
    """Three groups of 32 and one of 16 would also divide into four of 28."""
    config, arrays, matrix = read_recording(name, tmp_path)
    expected = read_whole(matrix)[:, :112]
    parts = {key: each for key, each in arrays.items() if "g_idx" not in key}
    if name == "w4a16":
        parts["linear.weight_packed"] = parts["linear.weight_packed"][:, :14].copy()
        parts["linear.weight_shape"] = np.array(expected.shape)
    else:
        parts["linear.qweight"] = parts["linear.qweight"][: 112 if name == "awq" else 14]
    save_file(parts, tmp_path / "model.safetensors")
    tensors = unpack(tmp_path, config)
    assert np.array_equal(read_whole(tensors["linear.weight"]), expected)


def packed(fields, bits):
    """Into words along the last axis, from the lowest bit up."""
    spread = np.unpackbits(fields.astype(np.uint8)[..., None], -1, bits, "little")
    return np.packbits(spread.reshape(len(fields), -1), -1, "little").view(np.int32)


def gptq_matrix(folder, codes, zeros, bits, **keys):
    """`codes` are [32, 128], and `zeros` the words for one group with scales of one."""
    parts = {"qweight": packed(codes, bits).T.copy(), "qzeros": zeros}
    save_file(parts | {"scales": np.ones((1, 32), np.float16)}, folder / "model.safetensors")
    config = {"quantization_config": {"quant_method": "gptq", "bits": bits, **keys}}
    return read_whole(unpack(folder, config)["weight"])


@pytest.mark.parametrize("said", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("less", [0, 1])
@pytest.mark.parametrize(
    ("bits", "sym"), [*product((2, 3, 4, 8), [True]), *product((2, 3, 4), [False])]
)
def test_gptqs_zero_points_are_right_whichever_format_is_named(bits, sym, less, said, tmp_path):
    rng, middle = np.random.default_rng(0), 2 ** (bits - 1)
    zeros = np.full((32, 1), middle) if sym else rng.integers(middle - 1, middle + 1, (32, 1))
    codes = (zeros + rng.normal(0, middle / 3, (32, 128))).round().clip(0, 2**bits - 1)
    stored = packed(zeros.T - less, bits)
    found = gptq_matrix(tmp_path, codes, stored, bits, sym=sym, checkpoint_format=said)
    assert np.array_equal(found, codes - zeros)


@pytest.mark.parametrize(("bits", "ones"), [(2, 0x55555555), (4, 0x11111111), (8, 0x01010101)])
def test_a_zero_point_of_0_leaves_its_neighbours_alone(bits, ones, tmp_path):
    """GPTQModel writes the first format by taking these ones from each word."""
    zeros = np.arange(32)[:, None] % 3
    codes = np.broadcast_to(zeros, (32, 128))
    stored = packed(zeros.T, bits) - np.int32(ones)
    assert not gptq_matrix(tmp_path, codes, stored, bits, sym=False).any()


@pytest.mark.parametrize("name", ["fp8-modelopt", "nvfp4-modelopt"])
@pytest.mark.parametrize("in_config", [None, {"quant_method": "fp8"}])
def test_nvidias_scheme_may_be_only_in_its_own_file(name, in_config, tmp_path):
    expected = logits(folder := llama(tmp_path, name))
    config = json.loads((folder / "config.json").read_text())
    own = {"producer": {"name": "modelopt"}, "quantization": config["quantization_config"]}
    (folder / "hf_quant_config.json").write_text(json.dumps(own))
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": in_config}))
    assert np.array_equal(logits(folder), expected)


def test_an_adapter_gets_its_inputs_in_their_own_order(tmp_path):
    name = "gptq-4-act-order"
    plain = llama(tmp_path, name, unpacked=True)
    adapter = tmp_path / "adapter"
    save_file(test_adapters.adapt(plain, adapter, "[qkv]_proj"), plain / "model.safetensors")
    runner = test_adapters.load(llama(tmp_path, name), {"own": str(adapter)}, "auto")
    adapted, base = test_adapters.logits(runner, "own", None)
    [merged] = test_adapters.logits(test_adapters.load(plain, {}), None)
    assert distance(adapted, merged) < EIGHT_BITS < distance(base, merged) / 2


def test_what_only_other_servers_need_is_left_out(tmp_path):
    extras = {"bias": np.zeros(32, np.float16), "input_scale": np.ones(1, np.float32)}
    with_extras = llama(tmp_path, "gptq-4", edit=lambda parts: parts | extras)
    assert np.array_equal(logits(with_extras), logits(llama(tmp_path, "gptq-4")))


@pytest.mark.parametrize(
    ("name", "part", "change", "words"),
    [
        ("awq", "qzeros", lambda zeros: zeros[1:], "blocks and scales of model.layers.0"),
        ("awq", "scales", lambda scales: scales * np.float16("nan"), "holds NaN"),
        ("gptq-4", "g_idx", lambda groups: groups + 2**30, "blocks and scales"),
        ("gptq-4", "qweight", lambda words: words.astype("f4"), "is stored as F32"),
        ("w4a16", "weight_shape", lambda shape: shape * 2**40, "blocks and scales"),
        ("w8a8", "weight_scale", lambda scales: scales[3:], "blocks and scales"),
        ("fp8", "weight_scale_inv", lambda scales: scales[:, :3], "blocks and scales"),
    ],
)
def test_parts_that_do_not_fit_name_their_file(name, part, change, words, tmp_path):
    folder = llama(tmp_path, name, edit=lambda parts: parts | {part: change(parts[part])})
    assert words in refusal(folder)
    assert str(folder / "model.safetensors") in refusal(folder)


_LAYERS = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "MXFP8"}}
_COMPRESSED = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
_COMPRESSED |= {"config_groups": {"all": {"weights": {"num_bits": 4}}}}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'. These are read: awq"),
        ({"quant_method": "awq", "version": "gemv"}, "quantization_config.version"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        (_COMPRESSED | {"format": "mxfp4-pack-quantized"}, "mxfp4"),
        ({"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": _LAYERS}, "MXFP8"),
        (_COMPRESSED | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (_COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
    ],
)
def test_another_scheme_is_refused_by_name_before_the_weights_are_needed(keys, words, tmp_path):
    (tiny_checkpoint(tmp_path, quantization_config=keys) / "model.safetensors").write_bytes(b"")
    assert words in refusal(tmp_path)
    with pytest.raises(SetupError, match=words):
        unpack(tmp_path, {"text_config": {"quantization_config": keys}})
