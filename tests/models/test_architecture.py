import math

import pytest

from despina.errors import SetupError
from despina.models.architecture import read_architecture, skipped_towers

LLAMA = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}
GPT2 = {"model_type": "gpt2", "vocab_size": 100, "n_embd": 64, "n_layer": 2, "n_head": 4}
GEMMA = LLAMA | {"model_type": "gemma3_text", "sliding_window_pattern": 2}
GEMMA4 = LLAMA | {"model_type": "gemma4_text"}
MIXTRAL = LLAMA | {"model_type": "mixtral"}
PHI3 = LLAMA | {"model_type": "phi3"}
EXPERTS = LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
REMOTE = {"AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (LLAMA | {"model_type": "falcon"}, "'falcon'.*Optimum"),
        (LLAMA | {"model_type": "jamba", "mamba_d_state": 16}, "'jamba'.*would not run"),
        ({"model_type": "qwen4", "text_config": {"num_experts": 8}}, "'qwen4'.*would not run"),
        (MIXTRAL | {"num_experts_per_tok": 9}, "num_experts_per_tok"),
        (MIXTRAL | {"num_local_experts": 10**9}, "num_experts"),
        (MIXTRAL | {"hidden_act": "gelu"}, "hidden_act"),
        (LLAMA | {"model_type": "glm4_moe", "n_group": 3}, "n_group"),
        (LLAMA | {"model_type": "olmoe", "clip_qkv": 8.0}, "clip_qkv"),
        (LLAMA | {"model_type": "lfm2", "full_attn_idxs": [1], "conv_L_cache": 99}, "convolution"),
        (LLAMA | {"model_type": "qwen3_5_text", "linear_num_key_heads": 5}, "key heads"),
        (LLAMA | {"model_type": "nemotron_h", "hybrid_override_pattern": "M?"}, "hybrid_override"),
        (EXPERTS | {"model_type": "qwen3_next", "hidden_act": "gelu_new"}, "hidden_act"),
        (GEMMA4 | {"enable_moe_block": True}, "top_k_experts"),
        (LLAMA | {"architectures": ["LlamaForSequenceClassification"]}, "does not generate"),
        (LLAMA | {"hidden_act": "xielu"}, "hidden_act"),
        (LLAMA | {"sliding_window": 128}, "sliding_window"),
        (LLAMA | {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (LLAMA | {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        (LLAMA | {"rope_interleaved": True}, "rope_interleaved"),
        (LLAMA | {"rope_scaling": {"type": "mrope"}}, "mrope"),
        (LLAMA | {"rope_scaling": {"type": "yarn", "factor": 4, "alpha": 1}}, "alpha"),
        (LLAMA | {"rope_scaling": {"type": "linear"}}, "factor"),
        (LLAMA | {"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "short_factor"),
        (LLAMA | {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        (LLAMA | {"layer_types": ["full_attention"]}, "layer_types"),
        (LLAMA | {"head_dim": 15}, "head_dim"),
        (LLAMA | {"num_key_value_heads": 3}, "num_key_value_heads"),
        (LLAMA | {"hidden_size": None}, "hidden_size"),
        (LLAMA | {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        (GEMMA | {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        (GEMMA | {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (GEMMA | {"hidden_activation": "relu"}, "hidden_activation"),
        (LLAMA | {"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "full_attention"),
        (LLAMA | {"auto_map": REMOTE, "scale_emb": 12, "use_cache": True}, "remote.*'scale_emb'"),
        (LLAMA | {"auto_map": REMOTE, "model_type": "minicpm"}, "remote code"),
        (PHI3 | {"lm_head_bias": True}, "lm_head_bias"),
        (PHI3 | {"rope_scaling": {"type": "yarn", "factor": 4}}, "short_factor"),
        (GEMMA | {"rope_parameters": {"rope_theta": 5}}, "rope_parameters"),
        (GEMMA | {"rope_scaling": {"type": "linear", "factor": 8}}, "rope_type"),
        (GEMMA4 | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (GEMMA4 | {"per_layer_config": {"1": {"sliding_window": 9}}}, "sliding_window"),
        (GEMMA4 | {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        (GEMMA4 | {"num_kv_shared_layers": 9}, "num_kv_shared_layers"),
        (GEMMA4 | {"layer_types": ["full_attention"]}, "layer_types"),
        (LLAMA | {"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers"),
        (LLAMA | {"model_type": "ministral3", "rope_parameters": {}}, "llama_4_scaling_beta"),
        ({"model_type": "gemma3"}, "text_config"),
        (GPT2 | {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        (GPT2 | {"add_cross_attention": True}, "add_cross_attention"),
        (GPT2 | {"n_embd": "wide"}, "n_embd"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(config, name):
    with pytest.raises(SetupError, match=name):
        read_architecture(config, "the model")


def test_options_that_change_nothing_are_accepted():
    harmless = {"sliding_window": None, "pretraining_tp": 2, "attention_dropout": 0.1, "notes": []}
    assert read_architecture(LLAMA | harmless, "a") == read_architecture(LLAMA, "b")


@pytest.mark.parametrize(
    ("model_type", "defaults"),
    [
        ("qwen2_moe", {}),
        ("qwen3_moe", {}),
        ("qwen3_next", {"head_dim": 256}),
        ("qwen3_5_moe_text", {"head_dim": 256}),
    ],
)
def test_qwens_mixtures_have_their_generations_defaults(model_type, defaults):
    config = EXPERTS | {"model_type": model_type, "num_hidden_layers": 4}
    in_full = config | defaults | {"max_position_embeddings": 32768}
    assert read_architecture(config, "a") == read_architecture(in_full, "b")


def _lfm3_ropes(**keys):
    return {"rope_parameters": {"full_attention": keys, "sliding_attention": keys}}


@pytest.mark.parametrize(
    ("model_type", "given", "as_transformers_reads_it"),
    [
        ("gpt_oss", {"rope_parameters": None}, {}),
        ("ministral3", {"rope_parameters": None}, {}),
        ("lfm3", {"rope_parameters": None}, {}),
        ("lfm3", {"rope_theta": 777}, {}),
        ("lfm3", _lfm3_ropes(rope_type="default"), _lfm3_ropes(rope_theta=1e6)),
        ("lfm3", {"norm_eps": 0.5, "rms_norm_eps": 0.25}, {"norm_eps": 0.25}),
        ("lfm2", {"rms_norm_eps": 0.25}, {}),
    ],
)
def test_null_and_rival_keys(model_type, given, as_transformers_reads_it):
    config = LLAMA | {"model_type": model_type, "num_hidden_layers": 5}
    meant = read_architecture(config | as_transformers_reads_it, "a")
    assert read_architecture(config | given, "b") == meant


def first_rope(config):
    attention_block, _ = read_architecture(config, "the model").layers[0].modules
    return attention_block.modules[-1].rope


def test_remote_code_with_no_keys_of_its_own_is_the_plain_family():
    published = {
        "auto_map": REMOTE,
        "embd_pdrop": 0.0,
        "full_attn_mod": 1,
        "torch_dtype": "bfloat16",
    }
    assert read_architecture(PHI3 | published, "a") == read_architecture(PHI3, "b")


def test_the_cure_for_remote_code_works():
    config = LLAMA | {"auto_map": REMOTE, "scale_emb": 12}
    assert read_architecture(config, "a", {"auto_map": None}) == read_architecture(LLAMA, "b")


@pytest.mark.parametrize(
    ("config", "length"),
    [
        (LLAMA | {"rope_scaling": YARN}, 8192),
        (LLAMA | {"rope_scaling": YARN, "max_position_embeddings": 9000}, 9000),
        (LLAMA | {"rope_scaling": {"type": "yarn", "factor": 2}}, 4096),
        (LLAMA | {"model_type": "olmo3", "num_hidden_layers": 4, "rope_scaling": YARN}, 8192),
    ],
)
def test_yarn_extends_the_context(config, length):
    assert read_architecture(config, "the model").context_length == length


def test_attn_factor_multiplies_yarns_own():
    """DeepSeek-R1-0528-Qwen3-8B's value is the one that cancels it."""
    assert first_rope(LLAMA | {"rope_scaling": YARN}).amplitude == 1 + 0.1 * math.log(4)
    scaling = YARN | {"attn_factor": 0.8782488562869419}
    assert first_rope(LLAMA | {"rope_scaling": scaling}).amplitude == pytest.approx(1)


_VERSION_4 = LLAMA | {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2}}
_VERSION_5 = LLAMA | {"rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 5e5}}


@pytest.mark.parametrize("stored", [_VERSION_4, _VERSION_5])
@pytest.mark.parametrize(
    ("overrides", "meant"),
    [
        ({"rope_scaling": YARN}, {"rope_scaling": YARN}),
        ({"rope_parameters": YARN}, {"rope_scaling": YARN}),
        ({"rope_parameters": YARN | {"rope_theta": 9}}, {"rope_scaling": YARN, "rope_theta": 9}),
        ({"rope_scaling": None}, {"rope_scaling": None}),
        ({"rope_theta": 9}, {"rope_theta": 9}),
        ({"text_config": {"rms_norm_eps": 0.5}}, {"rms_norm_eps": 0.5}),
    ],
)
def test_overrides_apply_whichever_version_wrote_the_file(stored, overrides, meant):
    assert read_architecture(stored, "a", overrides) == read_architecture(_VERSION_4 | meant, "b")


@pytest.mark.parametrize(
    ("config", "overrides"),
    [
        (LLAMA, {"rope_thetta": 9}),
        (GPT2, {"rope_theta": 9}),
        (GEMMA | {"rope_parameters": {"full_attention": {"rope_theta": 5}}}, {"rope_theta": 9}),
    ],
)
def test_overrides_that_would_be_ignored_are_refused(config, overrides):
    with pytest.raises(SetupError, match=r"--hf-overrides.*rope_thet"):
        read_architecture(config, "the model", overrides)


def test_an_override_may_repeat_what_the_file_says():
    assert read_architecture(LLAMA, "a", {"hidden_size": 64}) == read_architecture(LLAMA, "b")


def test_a_wrapper_names_the_towers_that_it_has():
    config = {"model_type": "gemma4", "vision_config": {}, "audio_config": None}
    assert skipped_towers(config) == ["vision"]
