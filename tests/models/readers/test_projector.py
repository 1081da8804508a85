"""`mmproj` files from llama.cpp's converter give the rows that their checkpoints do."""

import re

import gguf
import numpy as np
import pytest

from despina.convert import SourceSettings, prepare
from despina.llm import LLM
from despina.media.tower import TowerRunner
from despina.models.readers.gguf.file import GgufFile
from despina.settings import DecoderSettings
from despina.sources.gguf import GgufSource
from tests.support.gguf_files import MMPROJ_CASES, converted, rewrite
from tests.support.pictures import asking, noise
from tests.support.towers import TOWERS, write_seeing

_QWEN = ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")
_GEMMA4 = ("<|image|>", "<|video|>", "<|image>", "<image|>", "<|audio|>", "<|audio>", "<audio|>")
#: For each tower: a text model's file, the tokens that it needs, and a tile's width and height.
MODELS = {
    "smolvlm": ("llama3", ("<image>",), (32, 32)),
    "qwen3_5": ("qwen3_5", _QWEN, (40, 24)),
    "qwen3_vl": ("qwen3_vl", _QWEN, (40, 24)),
    "gemma3": ("gemma3_text-plain", ("<start_of_image>", "<end_of_image>"), (50, 50)),
    "gemma4-e": ("gemma4_text", _GEMMA4, (40, 24)),
    "gemma4": ("gemma4_text-moe", _GEMMA4, (40, 24)),
    "gemma4_unified": ("gemma4_text", _GEMMA4, (40, 24)),
    "mistral3": ("mistral3", ("[IMG]", "[IMG_BREAK]", "[IMG_END]"), (40, 24)),
    "lfm2_vl": ("lfm2-plain", ("<image>",), (96, 64)),
}


def pair(folder, name, text=None, keys=None, tensors=None):
    """A model, whose first few bytes' tokens have become the special ones, and its projector."""
    own, tokens, _ = MODELS[name]
    source = converted(folder / "made", text or own)
    stored = GgufFile.read([source]).keys
    names, types = stored["tokenizer.ggml.tokens"], stored["tokenizer.ggml.token_type"]
    names[4 : 4 + len(tokens)] = tokens
    types[4 : 4 + len(tokens)] = [gguf.TokenType.CONTROL.value] * len(tokens)
    changes = {"tokenizer.ggml.tokens": names, "tokenizer.ggml.token_type": types}
    # The converter does not write how Gemma 4 pools, since every real one does it alike.
    keys = {"clip.vision.projector.scale_factor": 2} if "gemma4" in name else keys
    projector = converted(folder / "made", f"mmproj-{name}")
    rewrite(projector, folder / "mmproj-F16.gguf", keys, tensors=tensors)
    return rewrite(source, folder / "model-Q8_0.gguf", changes)


def rows(model, name):
    prepared = prepare(str(model), SourceSettings(quantization="none"))
    folder = prepared.repository / prepared.vision_model / "1"
    feeds = {folder: {"pixels": np.asarray(noise(*MODELS[name][2]))}}
    if "audio_config" in TOWERS[name].config:
        audio = prepared.manifest.vision.audio
        features = np.random.RandomState(0).randn(70, audio.num_mel_bins or audio.samples_per_token)
        feeds[folder / "audio"] = {"features": features.astype(np.float32)}
    return np.vstack(
        [TowerRunner(at, DecoderSettings(threads=1)).encode(feeds[at]) for at in feeds]
    )


@pytest.mark.parametrize("name", MMPROJ_CASES.values())
def test_a_projector_gives_the_rows_of_its_checkpoint(tmp_path, name):
    right = rows(write_seeing(tmp_path / "checkpoint", name), name)
    # The converter keeps Gemma 3's last matrix in float16.
    tolerance = 5e-3 if name == "gemma3" else 1e-5
    np.testing.assert_allclose(rows(pair(tmp_path, name), name), right, atol=tolerance)


def test_the_first_files_mixed_up_two_names(tmp_path):
    right = rows(pair(tmp_path / "new", "smolvlm"), "smolvlm")
    stored = gguf.GGUFReader(converted(tmp_path, "mmproj-smolvlm")).tensors
    other = {"up": "down", "down": "up"}
    swapped = {
        each.name.replace(part, other[part]): each.data
        for each in stored
        for part in other
        if f"ffn_{part}" in each.name
    }
    old = pair(tmp_path / "old", "smolvlm", tensors=swapped)
    np.testing.assert_array_equal(rows(old, "smolvlm"), right)


_QWEN_BLOB = {
    "v.patch_embd": "v.patch_embed",
    "v.position_embd": "v.pos_embed",
    "v.post_ln": "v.merger.norm",
    "mm.0": "v.merger.linear_fc1",
    "mm.2": "v.merger.linear_fc2",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
    ".ln": ".norm",
    "deepstack.1": "deepstack_merger.0",
    "deepstack.0": "deepstack_merger.1",
    ".fc": ".linear_fc",
}
#: What Ollama's layer for llama.cpp renames, backwards.
BLOB_NAMES = {
    "qwen3_5": _QWEN_BLOB,
    "qwen3_vl": _QWEN_BLOB,
    "gemma4": {},
    "gemma4-e": {
        "a.pre_encode.out": "mm.a.fc",
        "attn_k_rel": "linear_pos",
        "attn_pre_norm": "ln1",
        **{f"a.blk.{n}.ln2": f"a.blk.{n}.layer_pre_norm" for n in (0, 1)},
        **{f"a.blk.{n}.attn_post_norm": f"a.blk.{n}.ln2" for n in (0, 1)},
        "^a.input_projection": "a.pre_encode.out",
    },
    "gemma3": {
        "_embd": "_embedding",
        "post_ln": "post_layernorm",
        ".ln": ".layer_norm",
        "attn_out": "attn_output",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
        "mm.": "mm.mm_",
    },
    "mistral3": {
        "patch_embd": "patch_conv",
        "pre_ln": "encoder_norm",
        "attn_out": "attn_output",
        "ln1": "attn_norm",
        "ln2": "ffn_norm",
        "mm.1": "mm.linear_1",
        "mm.2": "mm.linear_2",
        "patch_merger": "patch_merger.merging_layer",
        "input_norm": "norm",
    },
}


@pytest.mark.parametrize("name", BLOB_NAMES)
def test_ollama_keeps_the_same_tower_inside_the_models_file(tmp_path, name):
    model, projector = pair(tmp_path, name), tmp_path / "mmproj-F16.gguf"
    own = GgufFile.read([model]).keys["general.architecture"]
    stated = GgufFile.read([projector]).keys.items()
    keys = {
        k.replace("clip", own): v for k, v in stated if k.startswith(("clip.vision", "clip.audio"))
    }
    keys = {k: v for k, v in keys.items() if "projector_type" not in k and "is_deep" not in k}
    keys[f"{own}.spatial_merge_size"] = 2
    if name == "qwen3_vl":
        keys[f"{own}.vision.deepstack_visual_indexes"] = [1, 0]
    tensors = {}
    for key, values in as_ollama_lays_them_out(projector, name).items():
        for usual, other in BLOB_NAMES[name].items():
            key = re.sub(usual.replace(".", r"\."), other, key)
        tensors[key] = values
    (tmp_path / "blobs").mkdir()
    blob = rewrite(model, tmp_path / "blobs/sha256-0123", keys, tensors=tensors)
    np.testing.assert_array_equal(rows(blob, name), rows(model, name))


def as_ollama_lays_them_out(projector, name):
    tensors = {each.name: each.data for each in gguf.GGUFReader(projector).tensors}
    tensors.pop("v.token_embd.img_break", None)
    if "qwen" in name:
        frames = [tensors.pop(f"v.patch_embd.weight{suffix}") for suffix in ("", ".1")]
        tensors["v.patch_embd.weight"] = np.stack(frames, 2).reshape(-1, 2, 4, 4)
    for key in list(tensors):
        if "qkv" in key:
            parts = zip("qkv", np.split(tensors.pop(key), 3), strict=True)
            tensors |= {key.replace("qkv", letter): part for letter, part in parts}
        elif name == "mistral3" and ("attn_q" in key or "attn_k" in key):
            tensors[key] = tensors[key].reshape(2, -1, 2, 32).swapaxes(1, 2).reshape(32, 32)
    return tensors


def test_a_gguf_model_answers_about_a_picture(tmp_path):
    template = "{{ messages[0].content }}"
    with LLM(
        pair(tmp_path, "qwen3_vl"), threads=1, chat_template=template, max_model_len=256
    ) as llm:
        chats = [asking(noise(40, 24, seed), "Hi") for seed in (0, 1)]
        replies = llm.chat(chats, max_tokens=1, temperature=0, logprobs=1)
    assert [reply.prompt_token_ids.count(4) for reply in replies] == [15, 15]
    assert replies[0].outputs[0].logprobs != replies[1].outputs[0].logprobs


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"text": "qwen3"}, "another model"),
        ({"keys": {"clip.vision.projection_dim": 64}}, "another model"),
        ({"keys": {"clip.projector_type": "mlp"}}, "'mlp' are not read"),
        ({"keys": {"clip.vision.patch_size": None}}, "patch_size"),
    ],
)
def test_a_projector_that_cannot_be_used_is_left_out(tmp_path, caplog, changes, says):
    assert not prepare(str(pair(tmp_path, "smolvlm", **changes)), SourceSettings()).vision_model
    assert says in caplog.text


@pytest.mark.parametrize(
    ("others", "chosen"),
    [
        (["mmproj-F32", "mmproj-F16", "Eye-4B-UD-Q2_K_XL"], "mmproj-F16"),
        (["mmproj-Eye-4B-f16", "mmproj-Ear-f16", "Ear-Q8_0"], "mmproj-Eye-4B-f16"),
        (["Eye-4B.mmproj-Q8_0", "Ear-Q8_0"], "Eye-4B.mmproj-Q8_0"),
        (["mmproj-F16", "Ear-Q8_0"], None),
    ],
)
def test_a_model_takes_only_its_own_projector(tmp_path, others, chosen):
    for name in ("Eye-4B-Q4_K_M", *others):
        (tmp_path / f"{name}.gguf").touch()
    source = GgufSource.of_file(tmp_path / "Eye-4B-Q4_K_M.gguf")
    assert source.projector == (chosen and f"{chosen}.gguf")
