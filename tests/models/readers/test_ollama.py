"""Files as Ollama's converter writes them give the logits of Transformers' checkpoint.

Each is llama.cpp's file, with the differences that Ollama's converter and its compatibility layer
for llama.cpp show.
"""

import json
import re

import gguf
import numpy as np
import pytest

from despina.convert import SourceSettings, prepare
from despina.errors import SetupError
from despina.models.readers.checkpoint import open_checkpoint
from despina.models.readers.gguf.file import GgufFile
from despina.sources.gguf import GgufSource
from despina.text.template import find_templates
from despina.text.tokenizer import Tokenizer
from tests.models.test_families import TOLERANCE, error_against_recording
from tests.support.gguf_files import GGUF_CASES, converted, rewrite

_TOWERS = ("v.blk.0.attn_q.weight", "mm.0.weight", "a.conv.weight", "mtp.fc.weight")


def blob(folder, name, keys=None, renamed=None, architecture=None, edit=dict):
    """`renamed` has patterns of keys and of tensors' names. A key that is None is left out."""
    source = converted(folder, name)
    stored = GgufFile.read([source]).keys
    own = stored["general.architecture"]
    architecture = architecture or own

    def new_name(name):
        for pattern, replacement in (renamed or {}).items():
            name = re.sub(pattern, replacement, name)
        return re.sub(rf"^{own}\.", f"{architecture}.", name)

    changes = dict.fromkeys(stored) | {new_name(key): value for key, value in stored.items()}
    for key, value in (keys or {}).items():
        changes[key if key.startswith("tokenizer") else f"{architecture}.{key}"] = value
    tensors = {each.name: each.data for each in gguf.GGUFReader(source).tensors}
    tensors = dict.fromkeys(tensors) | edit({new_name(key): x for key, x in tensors.items()})
    tensors |= dict.fromkeys(_TOWERS, np.ones((4, 32), "f"))
    changes["general.architecture"] = architecture
    return rewrite(source, folder / "sha256-0123", changes, tensors=tensors)


def small_file(path, name):
    with open_checkpoint(GgufSource.of_file(path), with_tokenizer=True) as checkpoint:
        return checkpoint.source.read_json(name)


def alternating_experts(tensors):
    for name in [name for name in tensors if "ffn_gate_exps" in name]:
        pair = [tensors.pop(name.replace("gate", part)) for part in ("gate", "up")]
        shape = (len(pair[0]), -1, *pair[0].shape[2:])
        tensors[name.replace("gate", "gate_up")] = np.stack(pair, 2).reshape(shape)
    return tensors


_GPT_OSS = {
    "architecture": "gptoss",
    "keys": dict.fromkeys(["rope.scaling.type", "expert_feed_forward_length"])
    | {"tokenizer.ggml.pre": "default"},
    "renamed": {"attn_output": "attn_out", r"sinks\.weight": "sinks", "post_attention": "ffn"},
}
_GEMMA3_ROPES = {"freq_base$": "global.freq_base", "freq_base_swa": "local.freq_base"}
_MINISTRAL_ROPE = {
    "yarn_beta": "beta",
    "yarn_log_multiplier": "mscale_all_dim",
    r"attention\.temperature_scale": "rope.scaling_beta",
}
_UNSET = {"rope.scaling.type": "", "rope.scaling.factor": 0.0, "rope.scaling.beta_fast": 0.0}
_DT = {r"ssm_dt\.bias": "ssm_dt"}
_LATENT = {"latent_down": "latent_in", "latent_up": "latent_out"}
_GLM_LITE = {"attention.head_count_kv": 4, "attention.key_length": 44, "expert_group_count": None}
_GLM_LITE |= {"attention.key_length_mla": 76, "attention.value_length_mla": 64}
BLOBS = [
    ("gemma3_text-plain", {"keys": {"final_logit_softcapping": 30.0}, "renamed": _GEMMA3_ROPES}),
    ("gemma4_text-moe", {"renamed": {r"ffn_down_exps\.scale": "ffn_gate_inp.per_expert_scale"}}),
    ("glm4_moe_lite", {"architecture": "glm4moelite", "keys": _GLM_LITE}),
    ("gpt_oss", _GPT_OSS),
    ("gpt_oss", _GPT_OSS | {"edit": alternating_experts}),
    ("lfm2-plain", {"keys": {"feed_forward_length": 999}, "renamed": {"token_embd_n": "output_n"}}),
    ("mistral3", {"keys": {"tokenizer.ggml.pre": "default"}, "renamed": _MINISTRAL_ROPE}),
    ("mistral3-untied", {"keys": _UNSET}),
    (
        "nemotron_h-moe",
        {"architecture": "nemotron_h_omni", "keys": {"moe_latent_size": None}, "renamed": _LATENT},
    ),
    ("olmo3", {"architecture": "olmo3", "renamed": {"yarn_attn_factor": "attn_factor"}}),
    ("qwen3_5", {"renamed": _DT}),
    ("qwen3_5_moe", {"keys": {"feed_forward_length": 0}, "renamed": _DT}),
    ("qwen3_moe-plain", {"keys": {"expert_feed_forward_length": None}}),
    ("qwen3_next", {"renamed": _DT}),
]


@pytest.mark.parametrize(("name", "changes"), BLOBS, ids=[name for name, _ in BLOBS])
def test_logits_match_transformers(name, changes, tmp_path):
    path, overrides = blob(tmp_path, name, **changes), GGUF_CASES[name].overrides
    assert error_against_recording(path, name, hf_overrides=overrides) < TOLERANCE


@pytest.mark.parametrize(("context", "factor"), [(131072, 8), (32768, None)])
def test_gemma_3_gets_the_rope_that_its_file_leaves_out(context, factor, tmp_path):
    """Google's configs have these thetas, and from 4B up a linear factor of 8."""
    unsaid = ("rope.freq_base", "rope.freq_base_swa", "attention.layer_norm_rms_epsilon")
    keys = dict.fromkeys((*unsaid, "rope.scaling.type", "rope.scaling.factor"))
    path = blob(tmp_path, "gemma3_text-plain", keys | {"context_length": context})
    full, sliding = small_file(path, "config.json")["rope_parameters"].values()
    assert (full["rope_theta"], full.get("factor"), sliding["rope_theta"]) == (1e6, factor, 1e4)


def test_gemma_3_gets_a_chat_template_if_it_has_none(tmp_path):
    path = blob(tmp_path, "gemma3_text-plain", {"tokenizer.chat_template": None}, _GEMMA3_ROPES)
    template = find_templates(prepare(str(path), SourceSettings()).folder, None)["default"]
    turns = zip(["system", "user", "assistant", "user"], ["Be kind.", "a ", "b", "c"], strict=True)
    messages = [{"role": role, "content": text} for role, text in turns]
    assert template.render(
        {"messages": messages, "bos_token": "<bos>", "add_generation_prompt": True}
    ) == (
        "<bos><start_of_turn>user\nBe kind.\n\na<end_of_turn>\n<start_of_turn>model\nb"
        "<end_of_turn>\n<start_of_turn>user\nc<end_of_turn>\n<start_of_turn>model\n"
    )


def test_olmos_attention_factor_is_applied_once(tmp_path):
    keys = {"rope.scaling.attn_factor": 1.25, "rope.scaling.yarn_attn_factor": None}
    rope = small_file(blob(tmp_path, "olmo3", keys), "config.json")["rope_parameters"]
    assert rope["full_attention"]["attention_factor"] == 1.25
    assert "attn_factor" not in rope["full_attention"]


@pytest.mark.parametrize("name", ["gemma3_text-plain", "gemma4_text"])
def test_gemma_begins_a_text_with_its_token_and_no_space(name, tmp_path):
    keys = {"model": "llama", "tokens": ["<bos>", "▁", "a", "b", "ab"], "scores": [0.0] * 5}
    keys |= {"token_type": [3, 1, 1, 1, 1], "merges": ["a b"], "bos_token_id": 0}
    keys |= {"add_bos_token": name != "gemma4_text", "add_space_prefix": None}
    path = blob(tmp_path, name, {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    (tmp_path / "tokenizer.json").write_text(json.dumps(small_file(path, "tokenizer.json")))
    assert Tokenizer.load(tmp_path).encode("ab a") == [0, 4, 1, 2]


def test_tokens_past_the_embeddings_are_left_out_and_every_listed_end_counts(tmp_path):
    stored = GgufFile.read([converted(tmp_path, "qwen3")]).keys
    keys = {"tokens": "<image_soft_token>", "token_type": 4}
    keys = {f"tokenizer.ggml.{k}": [*stored[f"tokenizer.ggml.{k}"], x] for k, x in keys.items()}
    path = blob(tmp_path, "qwen3", keys | {"tokenizer.ggml.eos_token_ids": [7, 9]})
    assert "<image_soft_token>" not in str(small_file(path, "tokenizer.json"))
    assert {7, 9} < set(small_file(path, "generation_config.json")["eos_token_id"])


def test_llama_3_is_known_by_its_vocabulary(tmp_path):
    tokens = [*map(str, range(128009)), "<|eot_id|>"]
    keys = {"tokens": tokens, "token_type": None, "merges": ["1 2"], "pre": None}
    path = blob(tmp_path, "llama3", {f"tokenizer.ggml.{key}": x for key, x in keys.items()})
    assert r"\\p{N}{1,3}" in json.dumps(small_file(path, "tokenizer.json"))


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("qwen3", {"architecture": "qwen25vl"}, "unsupported architecture 'qwen25vl'"),
        ("nemotron_h", {"keys": {"tokenizer.ggml.pre": "default"}}, "with --tokenizer"),
        ("gemma3_text-plain", {"keys": {"final_logit_softcapping": 30.0}}, "softcapping"),
        (
            "mistral3",
            {"keys": {"rope.scaling.factor": None}, "renamed": _MINISTRAL_ROPE},
            "lacks its rope's scaling",
        ),
    ],
)
def test_what_cannot_be_read_rightly_is_refused_by_name(name, changes, words, tmp_path):
    with pytest.raises(SetupError, match=words):
        prepare(str(blob(tmp_path, name, **changes)), SourceSettings())
