"""Tiny checkpoints of every family, and what Transformers made of each.

A new case is one entry in `CASES`. Then run scripts/references/record_family_logits.py, which asks
Transformers for the tensors' names and shapes, and for the logits.
"""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.support.tiny import random_weights, write_checkpoint
from tests.support.tiny_tokenizer import CHATML, byte_level_tokenizer

RECORDINGS = Path(__file__).parents[1] / "data/reference/families"

#: Past every window below, and past two of attention's chunks of 128.
TOKEN_IDS = [(37 * position**2 + 11 * position + 5) % 293 for position in range(330)]
POSITIONS = [0, 7, 16, 47, 127, 128, 200, 256, 329]
COLUMNS = list(range(40, 90, 5))

_TOKENIZER = byte_level_tokenizer()
_VOCABULARY = {"vocab_size": len(_TOKENIZER["model"]["vocab"])}
_SHAPE = _VOCABULARY | {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


class Case(NamedTuple):
    model_type: str
    #: Each of these changes the logits, so a converter that ignored it would be caught.
    decisive: dict
    other: dict | None = None
    #: The config of a multimodal checkpoint, less its `text_config`.
    wrapper: dict | None = None

    def config(self):
        shape = _VOCABULARY if self.model_type == "gpt2" else _SHAPE
        text = {"model_type": self.model_type, **shape, **(self.other or {}), **self.decisive}
        return self.wrapper | {"text_config": text} if self.wrapper else text


def recording(name):
    """`forms` has the tensors as they are published and, if that differs, as version 5 has them."""
    return json.loads((RECORDINGS / f"{name}.json").read_text())


def write_case(path, name, config=None, form="published", chat_template=CHATML):
    shapes = recording(name)["forms"][form]["shapes"]
    return write_random(path, config or CASES[name].config(), shapes, chat_template)


def write_random(path, config, shapes, chat_template=CHATML):
    family = config.get("text_config", config)["model_type"]
    weights = {
        name: np.asarray(random_weights(name, shape, family, seed=0), np.float32)
        for name, shape in shapes.items()
    }
    return write_checkpoint(path, config, weights, _TOKENIZER, chat_template)


def _yarn(**keys):
    return {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128} | keys


def _longrope(kind):
    short = [1 + index / 4 for index in range(12)]
    return {"type": kind, "short_factor": short, "long_factor": [3 * each for each in short]}


_LLAMA3 = _yarn(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0)
_LINEAR = {"rope_type": "linear", "factor": 8.0}
_SIX_HEADS = {"hidden_size": 144, "num_attention_heads": 6, "num_key_value_heads": 3}
_FULL, _SLIDING = "full_attention", "sliding_attention"
_PHI3_LONG = {"partial_rotary_factor": 0.75, "max_position_embeddings": 2048}
_GEMMA3 = {"head_dim": 64, "num_hidden_layers": 3, "sliding_window_pattern": 2}
_GEMMA3_ROPES = {
    _FULL: {"rope_type": "default", "rope_theta": 5e4},
    _SLIDING: {"rope_type": "default", "rope_theta": 100.0},
}
_GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 37}
_GEMMA4_DENSE = _GEMMA4 | {"hidden_size_per_layer_input": 0}
_GEMMA4_E = _GEMMA4 | {
    "num_hidden_layers": 6,
    "layer_types": [_SLIDING, _FULL] * 3,
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": _VOCABULARY["vocab_size"],
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
}
_MINISTRAL3_ROPE = _yarn(rope_theta=1e5, mscale=1.0, mscale_all_dim=0.5, llama_4_scaling_beta=0.3)
_GPT2 = {"n_embd": 128, "n_layer": 2, "n_head": 4}
_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "patch_size": 4,
}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 8}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
}
_LOCAL_EXPERTS = {"num_local_experts": 4, "intermediate_size": 64}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 48}
_GROUPED = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_GROUPS = {"n_group": 3, "routed_scaling_factor": 2.5, "norm_topk_prob": False}
_LATENT = _GROUPED | {"num_key_value_heads": 4, "q_lora_rank": 96, "kv_lora_rank": 64}
_LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 12, "v_head_dim": 40}
_DEEPSEEK = _LATENT | {"first_k_dense_replace": 1, "max_position_embeddings": 512}
_DEEPSEEK_ROPE = _yarn(mscale=0.707, mscale_all_dim=0.707)
_MISTRAL4_WRAPPER = {
    "model_type": "mistral3",
    "vision_config": _TOWER,
    "tie_word_embeddings": False,
}
_MAMBA = {
    "layer_types": ["mamba", "attention", "mamba"],
    "num_hidden_layers": 3,
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "shared_intermediate_size": 96,
}
_NEMOTRON = {"mamba_num_heads": 4, "mamba_head_dim": 40, "ssm_state_size": 16, "n_groups": 2}
_NEMOTRON3 = _NEMOTRON | _GROUPED | {"head_dim": 16, "moe_shared_expert_intermediate_size": 48}
_DELTA = {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 32,
}
_MROPE = {
    "rope_type": "default",
    "rope_theta": 1e7,
    "partial_rotary_factor": 0.5,
    "mrope_section": [3, 3, 2],
    "mrope_interleaved": True,
}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
_QWEN_TOWER |= {"patch_size": 4, "out_hidden_size": 128, "num_position_embeddings": 4}
_QWEN_VL_TOWER = _QWEN_TOWER | {"deepstack_visual_indexes": [0]}
_QWEN_VL = {
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [8, 5, 3]},
}
_LFM_TOWER = {"vision_config": _TOWER | {"num_key_value_heads": 1}, "projector_hidden_size": 16}
_LFM3 = {"num_hidden_layers": 5, "head_dim": 32, "pad_token_id": 0}

CASES = {
    "llama2": Case("llama", {"rms_norm_eps": 1e-2}, {"num_key_value_heads": 4}),
    "llama2-linear": Case("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "llama2-dynamic": Case("llama", {}, {"rope_scaling": {"type": "dynamic", "factor": 4.0}}),
    "llama2-yarn": Case(
        "llama", {"rope_scaling": _yarn(finetuned=True)}, {"max_position_embeddings": 128}
    ),
    "llama3": Case("llama", {"rope_theta": 5e5, "rope_scaling": _LLAMA3}, {"head_dim": 64}),
    "llama-biased": Case("llama", {"attention_bias": True, "mlp_bias": True}),
    "tinyllama": Case("llama", {}, {"num_attention_heads": 8, "num_key_value_heads": 1}),
    "smollm2": Case(
        "llama",
        {"rope_theta": 1e5, "tie_word_embeddings": True},
        _SIX_HEADS | {"intermediate_size": 200},
    ),
    "smollm3": Case("smollm3", {"no_rope_layer_interval": 2}, _SIX_HEADS),
    "smollm3-window": Case(
        "smollm3", {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 21}
    ),
    "mistral": Case("mistral", {"sliding_window": 10}, {"use_sliding_window": False}),
    "ministral": Case(
        "mistral", {"layer_types": [_SLIDING, _FULL], "sliding_window": 150}, {"head_dim": 32}
    ),
    "ministral3": Case(
        "ministral3", {"rope_parameters": _MINISTRAL3_ROPE, "sliding_window": 99}, {"head_dim": 32}
    ),
    "ministral3-defaults": Case("ministral3", {}),
    "mistral3": Case(
        "ministral3",
        {"rope_parameters": _MINISTRAL3_ROPE},
        {"head_dim": 32},
        {"model_type": "mistral3", "vision_config": _TOWER},
    ),
    "mistral3-untied": Case(
        "mistral",
        {},
        {},
        {"model_type": "mistral3", "vision_config": _TOWER, "tie_word_embeddings": False},
    ),
    "qwen2": Case(
        "qwen2", {}, {"sliding_window": 10, "use_sliding_window": False, "max_window_layers": 0}
    ),
    "qwen2-window": Case(
        "qwen2", {"sliding_window": 10, "use_sliding_window": True, "max_window_layers": 1}
    ),
    "qwen2.5-yarn": Case(
        "qwen2", {"rope_scaling": _yarn(attention_factor=1.3)}, {"tie_word_embeddings": True}
    ),
    "qwen3": Case("qwen3", {"rope_theta": 1e6}, {"head_dim": 64}),
    "phi3": Case("phi3", {"sliding_window": 10}),
    "phi3-short": Case(
        "phi3",
        {"rope_scaling": _longrope("yarn"), "original_max_position_embeddings": 512},
        _PHI3_LONG,
    ),
    "phi3-long": Case(
        "phi3",
        {"rope_scaling": _longrope("longrope"), "original_max_position_embeddings": 64},
        _PHI3_LONG,
    ),
    "granite": Case("granite", _GRANITE, _SIX_HEADS),
    "olmo2": Case("olmo2", {"rope_theta": 5e5, "attention_bias": True}),
    "olmo3": Case(
        "olmo3",
        {"sliding_window": 50, "rope_theta": 1e4, "rope_scaling": _yarn()},
        _SIX_HEADS | {"num_hidden_layers": 4},
    ),
    "gemma3_text": Case(
        "gemma3_text",
        {
            "sliding_window": 10,
            "query_pre_attn_scalar": 48,
            "rope_theta": 5e4,
            "rope_local_base_freq": 100.0,
            "rope_scaling": _LINEAR,
        },
        _GEMMA3,
    ),
    "gemma3_text-both-ropes": Case(
        "gemma3_text", {"rope_parameters": _GEMMA3_ROPES, "rope_scaling": _LINEAR}, _GEMMA3
    ),
    "gemma3_text-defaults": Case("gemma3_text", {}, {"num_hidden_layers": 6, "head_dim": 32}),
    "gemma3": Case(
        "gemma3_text",
        {"sliding_window": 130},
        _GEMMA3,
        {
            "model_type": "gemma3",
            "vision_config": _TOWER | {"image_size": 16},
            "mm_tokens_per_image": 4,
        },
    ),
    "gemma4_text": Case(
        "gemma4_text",
        {"final_logit_softcapping": 5.0, "attention_k_eq_v": True},
        _GEMMA4_DENSE | {"num_global_key_value_heads": 1},
    ),
    "gemma4_text-e": Case("gemma4_text", {"sliding_window": 21}, _GEMMA4_E | _SIX_HEADS),
    "gemma4": Case(
        "gemma4_text", {}, _GEMMA4_E, {"model_type": "gemma4", "vision_config": _GEMMA4_TOWER}
    ),
    "gemma4_unified": Case(
        "gemma4_unified_text", {"attention_k_eq_v": True}, _GEMMA4, {"model_type": "gemma4_unified"}
    ),
    "gpt2": Case("gpt2", {"layer_norm_epsilon": 1e-2}, _GPT2),
    "gpt2-gelu": Case("gpt2", {"activation_function": "gelu"}, _GPT2 | {"n_inner": 192}),
    "granitemoe": Case("granitemoe", {"num_experts_per_tok": 3}, _GRANITE | _LOCAL_EXPERTS),
    "granitemoeshared": Case("granitemoeshared", {"shared_intermediate_size": 40}, _LOCAL_EXPERTS),
    "mixtral": Case("mixtral", {"sliding_window": 40}, _LOCAL_EXPERTS),
    "olmoe": Case("olmoe", {"num_experts_per_tok": 3}, {"num_experts": 9, "intermediate_size": 16}),
    "qwen2_moe": Case("qwen2_moe", {"decoder_sparse_step": 2}, _SHARED_EXPERT),
    "qwen3_moe": Case("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [1]}, _EXPERTS),
    "glm4_moe": Case(
        "glm4_moe", _GROUPS | {"use_qk_norm": True}, _GROUPED | {"attention_bias": True}
    ),
    "deepseek_v2": Case(
        "deepseek_v2", {"q_lora_rank": None, "rope_scaling": _DEEPSEEK_ROPE}, _DEEPSEEK
    ),
    "deepseek_v3": Case(
        "deepseek_v3",
        {"rope_scaling": _DEEPSEEK_ROPE, "topk_group": 2},
        _DEEPSEEK | {"n_group": 3, "topk_group": 1},
    ),
    "deepseek_v3-halves": Case(
        "deepseek_v3",
        {"rope_interleave": False, "attention_bias": True, "n_shared_experts": 2},
        _DEEPSEEK | _GROUPS | {"topk_group": 1, "rope_scaling": _yarn(mscale_all_dim=0.5)},
    ),
    "glm4_moe_lite": Case("glm4_moe_lite", {"rope_theta": 1e6}, _DEEPSEEK),
    "glm4_moe_lite-reversed": Case(
        "glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"]}, _LATENT
    ),
    "mistral4": Case(
        "mistral4",
        {"rope_parameters": _MINISTRAL3_ROPE | {"mscale": 0.5, "llama_4_scaling_beta": 0.1}},
        _LATENT,
        _MISTRAL4_WRAPPER,
    ),
    "mistral4-defaults": Case("mistral4", {"n_group": 2}, _LATENT, _MISTRAL4_WRAPPER),
    "gemma4_text-moe": Case(
        "gemma4_text", {"enable_moe_block": True}, _GEMMA4_DENSE | _EXPERTS | {"top_k_experts": 2}
    ),
    "gpt_oss": Case(
        "gpt_oss",
        {"swiglu_limit": 1.5, "sliding_window": 33},
        _LOCAL_EXPERTS | {"num_experts_per_tok": 2, "head_dim": 16},
    ),
    "granitemoehybrid": Case(
        "granitemoehybrid", {"time_step_limit": [0.4, 1.0]}, _GRANITE | _LOCAL_EXPERTS | _MAMBA
    ),
    "granitemoehybrid-dense": Case(
        "granitemoehybrid",
        {"position_embedding_type": "rope", "mamba_proj_bias": True, "mamba_n_groups": 2},
        _MAMBA | {"num_local_experts": 0, "num_experts_per_tok": 0},
    ),
    "qwen3_5_text": Case("qwen3_5_text", {"linear_conv_kernel_dim": 3}, _DELTA),
    "qwen3_5": Case(
        "qwen3_5_text",
        {"rope_parameters": _MROPE},
        _DELTA,
        {"model_type": "qwen3_5", "vision_config": _QWEN_TOWER, "tie_word_embeddings": True},
    ),
    "qwen3_5_moe": Case(
        "qwen3_5_moe_text",
        {},
        _DELTA | _SHARED_EXPERT,
        {"model_type": "qwen3_5_moe", "vision_config": _QWEN_TOWER},
    ),
    "qwen3_vl": Case(
        "qwen3_vl_text", {}, _QWEN_VL, {"model_type": "qwen3_vl", "vision_config": _QWEN_VL_TOWER}
    ),
    "qwen3_vl_moe": Case(
        "qwen3_vl_moe_text",
        {},
        _QWEN_VL | _EXPERTS | {"moe_intermediate_size": 48},
        {"model_type": "qwen3_vl_moe", "vision_config": _QWEN_VL_TOWER},
    ),
    "qwen3_next": Case("qwen3_next", {"norm_topk_prob": False}, _DELTA | _SHARED_EXPERT),
    "lfm2": Case(
        "lfm2",
        {"conv_bias": True, "block_ff_dim": 200, "block_multiple_of": 32},
        {"full_attn_idxs": [1]},
    ),
    "lfm2_vl": Case(
        "lfm2", {}, {"layer_types": [_FULL, "conv"]}, {"model_type": "lfm2_vl", **_LFM_TOWER}
    ),
    "lfm2_moe": Case(
        "lfm2_moe",
        {"routed_scaling_factor": 2.0, "num_dense_layers": 1},
        _EXPERTS | {"layer_types": ["conv", _FULL]},
    ),
    "lfm3": Case("lfm3", {"sliding_window": 30}, _LFM3),
    "lfm3_vl": Case(
        "lfm3",
        {"use_sandwich_norm": False, "use_attention_gate": False},
        _LFM3,
        {"model_type": "lfm3_vl", **_LFM_TOWER},
    ),
    "nemotron_h": Case(
        "nemotron_h",
        {"layer_norm_epsilon": 1e-2, "mlp_bias": True},
        _NEMOTRON | {"hybrid_override_pattern": "M-*-", "num_hidden_layers": 4, "head_dim": 16},
    ),
    "nemotron_h-moe": Case(
        "nemotron_h",
        _GROUPS | {"moe_latent_size": 64},
        _NEMOTRON3 | {"hybrid_override_pattern": "*EME", "num_hidden_layers": 4},
    ),
    # Without the options that GGUF has no place for.
    "gemma3_text-plain": Case(
        "gemma3_text",
        {},
        {"num_hidden_layers": 6, "head_dim": 32, "query_pre_attn_scalar": 32}
        | {"sliding_window": 20, "rope_scaling": _LINEAR},
    ),
    "lfm2-plain": Case("lfm2", {}, {"layer_types": ["conv", _FULL], "block_ff_dim": 200}),
    "qwen2_moe-plain": Case("qwen2_moe", {}, _SHARED_EXPERT),
    "qwen3_moe-plain": Case("qwen3_moe", {}, _EXPERTS | {"norm_topk_prob": True}),
}
