"""GGUF files from llama.cpp's converter, against the logits of Transformers' checkpoint."""

import math
from functools import partial

import gguf
import numpy as np
import onnx
import pytest
from gguf import GGMLQuantizationType as Type

from despina.convert import SourceSettings, prepare
from despina.models.families import FAMILIES
from despina.models.quantization.blocks import Blocks, as_floats, common_format, in_chunks, join
from despina.models.readers.codes import NVFP4
from despina.models.readers.gguf import block_types, unpacking
from despina.models.readers.gguf.config import ARCHITECTURES, find_family
from despina.models.readers.gguf.file import GgufFile
from despina.models.readers.gguf.ollama import in_usual_spelling
from despina.models.readers.tensors import Computed
from despina.runners import open_runner, packed_store
from despina.settings import DecoderSettings
from tests.models.readers.test_ollama import blob, small_file
from tests.models.test_families import TOLERANCE, error_against_recording
from tests.support.families import TOKEN_IDS
from tests.support.forward import Forward
from tests.support.gguf_blocks import KEPT_TYPES, dequantize, random_blocks
from tests.support.gguf_files import GGUF_CASES, POOLING_CASES, converted, rewrite
from tests.support.topology import take_each_cpu_for_a_core

#: What rounding the activations, and perhaps the weights, to 8 bits may do to these logits.
EIGHT_BITS = 0.07


def logits(path, quantization="auto"):
    prepared = prepare(str(path), SourceSettings(quantization=quantization))
    return Forward(prepared, threads=1).run(TOKEN_IDS[:60]).logits


def distance(found, exact):
    """The median, since rounding may send the odd token to another expert."""
    return np.median(np.linalg.norm(found - exact, axis=1) / np.linalg.norm(exact, axis=1))


@pytest.mark.parametrize("name", GGUF_CASES)
def test_logits_match_transformers(name, tmp_path):
    overrides = GGUF_CASES[name].overrides
    error = error_against_recording(converted(tmp_path, name), name, hf_overrides=overrides)
    assert error < TOLERANCE


def test_every_architecture_and_every_family_has_a_case(tmp_path):
    names = [*GGUF_CASES, *POOLING_CASES]
    files = [in_usual_spelling(GgufFile.read([converted(tmp_path, name)])) for name in names]
    assert {file.keys["general.architecture"] for file in files} == set(ARCHITECTURES)
    model_types = {find_family(file).model_type for file in files}
    # These are read as a family that they are a case of.
    assert set(FAMILIES) - model_types == {
        "deepseek_v2",
        "gemma4_unified_text",
        "glm4_moe_lite",
        "granitemoe",
        "ministral",
        "olmo2",
    }


@pytest.mark.parametrize("kind", KEPT_TYPES, ids=repr)
def test_blocks_hold_what_the_gguf_package_unpacks(kind):
    data = random_blocks(kind, (6, 512))
    if kind in (Type.Q4_1, Type.Q4_K):
        data[0, :2] = 0  # A block with a minimum, but no scale.
    blocks, expected = block_types.unpack(data, kind), dequantize(data, kind)
    assert blocks.codes.max() < 2**blocks.form.bits
    assert np.abs(blocks.values() - expected).max() < 1e-6 * np.abs(expected).max()


@pytest.mark.parametrize("other", [Type.Q4_1, Type.Q3_K], ids=repr)
@pytest.mark.parametrize("kind", KEPT_TYPES, ids=repr)
def test_rows_of_two_types_are_joined_with_their_values(kind, other):
    parts = [block_types.unpack(random_blocks(each, (2, 256)), each) for each in (kind, other)]
    expected = np.vstack([part.values() for part in parts])
    found = as_floats(join(parts, common_format(part.form for part in parts)))
    assert np.abs(found - expected).max() < 1e-4 * np.abs(expected).max()


def wide_llama(tmp_path, type_of):
    """Tied, and wide enough for the K-quants. `type_of` gives each matrix's type, by its name."""
    shapes = {"attn_k": (128, 256), "attn_v": (128, 256)}
    shapes |= dict.fromkeys(("attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down"), (256, 256))
    shapes = {f"blk.{index}.{name}": shape for index in (0, 1) for name, shape in shapes.items()}
    source = converted(tmp_path / "source")
    shapes["token_embd"] = (GgufFile.read([source]).tensors["token_embd.weight"].shape[0], 256)
    norms = ["output_norm", *(f"blk.{i}.{name}_norm" for i in (0, 1) for name in ("attn", "ffn"))]
    tensors = {f"{name}.weight": np.ones(256, np.float32) for name in norms}
    for seed, (name, shape) in enumerate(shapes.items()):
        tensors[f"{name}.weight"] = random_blocks(type_of(name), shape, seed)
    keys = {"embedding_length": 256, "feed_forward_length": 256, "rope.dimension_count": 64}
    keys |= {"attention.head_count": 4, "attention.head_count_kv": 2, "attention.key_length": 64}
    keys = {f"llama.{key}": value for key, value in keys.items()} | {"general.file_type": None}
    return rewrite(source, tmp_path / "wide.gguf", keys, type_of, tensors)


def stored_bytes(path):
    prepared = prepare(str(path), SourceSettings())
    graph = onnx.load(prepared.manifest.graph_path(prepared.folder), load_external_data=False)
    codes = [each for each in graph.graph.initializer if each.data_type == onnx.TensorProto.UINT8]
    return sum(math.prod(each.dims) for each in codes if not each.name.startswith("embeddings"))


@pytest.mark.parametrize(
    ("kind", "bits"),
    [
        *[(Type.Q4_0, 4.5), (Type.Q4_1, 5), (Type.Q5_0, 5.5), (Type.Q5_1, 6), (Type.Q8_0, 8.5)],
        *[(Type.Q2_K, 2.625), (Type.Q3_K, 3.5625), (Type.Q4_K, 4.625), (Type.Q5_K, 5.625)],
        *[(Type.Q6_K, 6.5625), (Type.MXFP4, 4.5), (Type.IQ4_XS, 4.3125), (Type.IQ2_S, 3.5625)],
        *[(Type.TQ1_0, 2.0625), (Type.Q1_0, 1.125), (Type.F16, 8), (Type.BF16, 8)],
    ],
    ids=lambda each: getattr(each, "name", each),
)
def test_a_type_keeps_its_values_in_so_many_bits(kind, bits, tmp_path):
    path = wide_llama(tmp_path, lambda _: kind)
    assert distance(logits(path), logits(path, "none")) < EIGHT_BITS
    matrices = [each.shape for each in GgufFile.read([path]).tensors.values() if each.shape[1:]]
    together = 1 if kind in (Type.F16, Type.BF16) else 32  # The last panel is whole.
    num_weights = sum((rows + -rows % together) * depth for rows, depth in matrices)
    assert stored_bytes(path) == num_weights * bits / 8


def test_the_parts_of_one_projection_keep_their_own_types(tmp_path):
    """As in Q4_K_M, whose values and embeddings have 6 bits."""
    wider = ("attn_v", "token_embd")
    path = wide_llama(tmp_path, lambda name: Type.Q6_K if name.endswith(wider) else Type.Q4_K)
    assert distance(logits(path), logits(path, "none")) < EIGHT_BITS
    assert stored_bytes(path) < 1.03 * path.stat().st_size
    assert prepare(str(path), SourceSettings()).quantization == "Q4_K"


@pytest.mark.parametrize(
    "name", ["gpt2", "gpt_oss", "granitemoeshared", "qwen3_5", "qwen3_next", "deepseek_v3"]
)
def test_rearranged_weights_are_not_rounded_again(name, tmp_path):
    """Gates and ups differ in type here, so an expert's matrix must hold both."""
    types = {"gate": Type.Q4_1, "up": Type.MXFP4, "ssm_ba": Type.Q8_0}

    def type_of(tensor):
        return next((kind for word, kind in types.items() if word in tensor), Type.Q4_0)

    path = rewrite(converted(tmp_path, name), tmp_path / "mixed.gguf", type_of=type_of)
    assert distance(logits(path), logits(path, "none")) < EIGHT_BITS
    num_weights = sum(math.prod(each.shape) for each in GgufFile.read([path]).tensors.values())
    assert stored_bytes(path) < num_weights * 5.5 / 8  # With their scales.


@pytest.mark.parametrize("kind", [Type.Q2_K, Type.Q4_0], ids=repr)
def test_groups_of_threads_get_the_same_bits_from_their_own_copies(kind, tmp_path, monkeypatch):
    take_each_cpu_for_a_core(monkeypatch)
    prepared = prepare(str(wide_llama(tmp_path, lambda _: kind)), SourceSettings())
    whole, divided = (
        Forward(prepared, threads=2, tensor_parallel_size=size).run(TOKEN_IDS[:20]).logits
        for size in (1, 2)
    )
    assert np.array_equal(whole, divided)


def test_embeddings_for_each_layer_are_kept_too(tmp_path, monkeypatch):
    """No GGML type has blocks that fit this table, so it is swapped once it has been read."""
    read_tensors, name = unpacking.read_tensors, "embed_tokens_per_layer.weight"

    def with_blocks(*arguments):
        tensors = read_tensors(*arguments)
        path, shape = tensors[name].path, tensors[name].shape
        codes = np.random.default_rng(0).integers(16, size=shape, dtype=np.uint8)
        blocks = Blocks(NVFP4, codes, np.full((shape[0], shape[1] // 16), 1 / 32, np.float32))
        return tensors | {name: Computed(path, shape, NVFP4, partial(in_chunks, blocks))}

    monkeypatch.setattr(unpacking, "read_tensors", with_blocks)
    path = converted(tmp_path, "gemma4_text-e")
    assert distance(logits(path), logits(path, "none")) < EIGHT_BITS
    prepared = prepare(str(path), SourceSettings())
    assert b"PanelGather" in prepared.manifest.graph_path(prepared.folder).read_bytes()


def test_int4_rounds_only_what_is_wider(tmp_path):
    source = converted(tmp_path, "qwen3")
    narrow, wide = (
        rewrite(source, tmp_path / f"{kind}.gguf", type_of=lambda _, kind=kind: kind)
        for kind in (Type.Q4_0, Type.Q8_0)
    )
    assert np.array_equal(logits(narrow, "int4"), logits(narrow))
    assert distance(logits(wide, "int4"), logits(wide)) > 2 * EIGHT_BITS


def test_a_file_is_stored_once_and_run_from_there(tmp_path, monkeypatch):
    monkeypatch.setenv("DESPINA_CACHE_DIR", str(tmp_path / "cache"))
    path = wide_llama(tmp_path, lambda _: Type.Q2_K)
    prepared = prepare(str(path), SourceSettings())
    runner = open_runner(prepared.folder, prepared.manifest, DecoderSettings(threads=1))
    data = prepared.manifest.graph_path(prepared.folder).with_name("model.onnx.data")
    assert packed_store.entries() == []
    assert max(data.stat().st_size, runner.info.weights_bytes) < 1.01 * path.stat().st_size


def test_layers_that_only_draft_are_left_out(tmp_path):
    keys = {"glm4moe.block_count": 3, "glm4moe.nextn_predict_layers": 1}
    drafter = {"blk.2.nextn.enorm.weight": np.ones(128, np.float32)}
    path = rewrite(converted(tmp_path, "glm4_moe"), tmp_path / "a.gguf", keys, tensors=drafter)
    assert error_against_recording(path, "glm4_moe") < TOLERANCE


@pytest.mark.parametrize("keeps_parts", [False, True])
def test_latent_attention_as_the_first_converters_stored_it(keeps_parts, tmp_path):
    source, tensors = converted(tmp_path, "deepseek_v2"), {}
    stored = {each.name: each.data for each in gguf.GGUFReader(source).tensors}
    for scope in ("blk.0.attn_", "blk.1.attn_"):
        keys, values = (stored[f"{scope}{part}_b.weight"] for part in "kv")
        tensors[f"{scope}kv_b.weight"] = np.hstack([keys.swapaxes(1, 2), values]).reshape(-1, 64)
        for part, rows in (("k", keys.reshape(-1, 32)), ("v", values.reshape(-1, 64))):
            tensors[f"{scope}{part}_b.weight"] = rows if keeps_parts else None
    sizes = {"head_count_kv": 4, "key_length": 44, "value_length": 40}
    sizes |= {"key_length_mla": None, "value_length_mla": None}
    keys = {f"deepseek2.attention.{name}": size for name, size in sizes.items()}
    path = rewrite(source, tmp_path / "whole.gguf", keys, tensors=tensors)
    assert error_against_recording(path, "deepseek_v2") < TOLERANCE
    path = rewrite(path, tmp_path / "narrow.gguf", type_of=lambda _: Type.Q4_0)
    assert distance(logits(path), logits(path, "none")) < EIGHT_BITS


def test_mistral_large_3_is_told_from_deepseek_by_its_temperature(tmp_path):
    path = blob(tmp_path, "mistral4", {"attention.temperature_scale": 0.1}, None, "deepseek2")
    assert error_against_recording(path, "mistral4") < TOLERANCE


@pytest.mark.parametrize(("experts", "groups"), [(256, (8, 4)), (64, (1, 1))])
def test_deepseek_v3_gets_the_groups_that_its_first_files_leave_out(experts, groups, tmp_path):
    keys = {"expert_count": experts, "expert_group_count": None, "expert_group_used_count": None}
    config = small_file(blob(tmp_path, "deepseek_v3", keys), "config.json")
    assert (config["n_group"], config["topk_group"]) == groups


def test_a_shared_experts_gate_as_llama_quantize_saves_it(tmp_path):
    source = converted(tmp_path, name := "qwen2_moe-plain")
    gates = {t.name: t.data.ravel() for t in gguf.GGUFReader(source).tensors if "inp_sh" in t.name}
    path = rewrite(source, tmp_path / "flat.gguf", tensors=gates)
    assert gates and error_against_recording(path, name) < TOLERANCE


@pytest.mark.parametrize("key", ["scaling.factor", "scale_linear"])
def test_a_rope_factor_with_no_type_is_linear(key, tmp_path):
    keys = {"scaling.type": None, "scaling.factor": None, key: 4.0}
    keys = {f"llama.rope.{name}": value for name, value in keys.items()}
    path = rewrite(converted(tmp_path, "llama2-linear"), tmp_path / "older.gguf", keys)
    assert error_against_recording(path, "llama2-linear") < TOLERANCE
