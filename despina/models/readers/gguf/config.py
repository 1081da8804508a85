"""The config.json that a GGUF file's keys and tensors stand for."""

from typing import Any

from despina.errors import SetupError, quoted
from despina.models.encoders import BIDIRECTIONAL, ENCODERS
from despina.models.families import FAMILIES
from despina.models.family import FULL, LINEAR, MAX_LAYERS, SLIDING, Family
from despina.models.readers.gguf.file import GgufFile
from despina.models.readers.gguf.form import GgufForm, Header, Json, Unreadable
from despina.models.readers.gguf.pooling import read_label_keys
from despina.models.readers.tensors import read_whole

_ALL: list[type[Family]] = [*FAMILIES.values(), *ENCODERS.values(), *BIDIRECTIONAL.values()]
#: The families that have a form of their own, and do not only inherit one.
_READ = [family for family in _ALL if "gguf" in vars(family)]
ARCHITECTURES = sorted({name for family in _READ for name in family.gguf.architectures})

#: Each config key, with the GGUF key that has its value. A family ignores those it does not read.
_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "is_causal": "attention.causal",
    "sliding_window": "attention.sliding_window",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "clip_qkv": "attention.clamp_kqv",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "norm_topk_prob": "expert_weights_norm",
    "routed_scaling_factor": "expert_weights_scale",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
}
#: The same for `rope_parameters`, after "rope.".
_ROPE_KEYS = {
    "rope_theta": "freq_base",
    "rope_type": "scaling.type",
    "factor": "scaling.factor",
    "original_max_position_embeddings": "scaling.original_context_length",
    "attn_factor": "scaling.attn_factor",
    "attention_factor": "scaling.yarn_attn_factor",
    "beta_fast": "scaling.yarn_beta_fast",
    "beta_slow": "scaling.yarn_beta_slow",
    "truncate": "scaling.yarn_truncate",
    "mscale_all_dim": "scaling.yarn_log_multiplier",
}
#: Config keys that are true when some layer has this tensor.
_FLAGS = {
    "attention_bias": "attn_q.bias",
    "qkv_bias": "attn_q.bias",
    "mlp_bias": "ffn_up.bias",
    "use_qk_norm": "attn_q_norm.weight",
    "use_expert_bias": "exp_probs_b.bias",
    "use_sandwich_norm": "post_ffw_norm.weight",
    "use_attention_gate": "attn_gate.weight",
    "enable_moe_block": "ffn_gate_inp.weight",
    "mamba_conv_bias": "ssm_conv1d.bias",
    "mamba_proj_bias": "ssm_in.bias",
    "use_bias": "ssm_in.bias",
}
#: A layer is of the first type for which it has the tensor.
_LAYER_TYPES = {
    "ssm_a": LINEAR,
    "shortconv.conv.weight": "conv",
    "attn_output.weight": FULL,
    "ffn_gate_inp.weight": "moe",
    "ffn_up.weight": "mlp",
}
#: These hold what a config says, and not weights.
ROPE_FACTORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
#: What llama.cpp uses where a file does not say.
_LLAMA_CPP_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
#: These change what a model computes, and no config key stands for them.
_UNIMPLEMENTED = {"rope.scaling.alpha"}


def find_family(file: GgufFile) -> type[Family]:
    name = str(file.keys.get("general.architecture"))
    if (kind := file.keys.get("general.type", "model")) != "model" or name == "clip":
        raise SetupError(
            f"{file.path} is not a model, but its {quoted(str(kind))}. Give the model."
        )
    if name not in ARCHITECTURES:
        raise SetupError(
            f"{file.path} has the unsupported architecture {quoted(name)}. GGUF files of these are "
            f"read: {', '.join(ARCHITECTURES)}."
        )
    fitting = {each.gguf.when: each for each in _READ if name in each.gguf.architectures}
    return fitting[next((key for key in fitting if key and file.keys.get(key)), None)]


def read_config(file: GgufFile, family: type[Family]) -> Json:
    form, keys = family.gguf, file.keys
    for key in sorted(keys.keys() & _UNIMPLEMENTED):
        raise Unreadable(f"sets {key}, which Despina does not implement")
    config: Json = {"model_type": family.model_type, "sliding_window": None} | form.config
    for name, key in (_KEYS | form.keys).items():
        if key in keys:
            config[name] = keys[key] if name == "no_rope_layers" else _of_first_layer(keys[key])
    stored = {name.split(".", 2)[-1] for name in file.tensors if name.startswith("blk.")}
    stored |= {"attn_q.bias"} if "attn_qkv.bias" in stored else set()
    config |= {flag: tensor in stored for flag, tensor in _FLAGS.items()}
    # Layers after the last one are a draft head.
    num_layers = keys["block_count"] - keys.get("nextn_predict_layers", 0)
    if not 0 < num_layers <= MAX_LAYERS:
        raise ValueError(f"it has {num_layers} layers")
    config |= {
        "num_hidden_layers": num_layers,
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "sliding_window": config["sliding_window"] or None,
    }
    config.setdefault("num_key_value_heads", config["num_attention_heads"])
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    config["layer_types"] = _layer_types(file, form, keys, config)
    config["rope_parameters"] = _rope_parameters(file, form, keys, config)
    shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
    return config | form.derive(Header(keys, config, shapes)) | read_label_keys(file)


def read_sampling_defaults(file: GgufFile) -> Json:
    """As in generation_config.json."""
    found = {name: file.keys.get(f"general.sampling.{key}") for name, key in _SAMPLING_KEYS.items()}
    given = {name: value for name, value in found.items() if value is not None}
    if "repetition_penalty" in given:
        given["repeat_last_n"] = file.keys.get("general.sampling.penalty_last_n", 64)
    return {"do_sample": True} | _LLAMA_CPP_SAMPLING | given


def _of_first_layer(value: Any) -> Any:
    """A key may have a value for each layer, which is 0 where the layer has no such part."""
    return next(filter(None, value), 0) if isinstance(value, list) else value


def _layer_types(file: GgufFile, form: GgufForm, keys: Json, config: Json) -> list[str]:
    pattern = keys.get("attention.sliding_window_pattern", form.window_period)

    def has_window(index: int) -> bool:
        if not config["sliding_window"] or pattern is None:
            return bool(config["sliding_window"])
        return bool(pattern[index] if isinstance(pattern, list) else (index + 1) % pattern)

    types = []
    for index in range(config["num_hidden_layers"]):
        found = (
            kind for name, kind in _LAYER_TYPES.items() if f"blk.{index}.{name}" in file.tensors
        )
        kind = next(found, FULL)
        types.append(SLIDING if kind == FULL and has_window(index) else kind)
    return types


def _rope_parameters(file: GgufFile, form: GgufForm, keys: Json, config: Json) -> Json:
    given = {name: keys.get(f"rope.{key}") for name, key in _ROPE_KEYS.items()}
    rope: Json = {"rope_theta": 10_000.0}
    given["factor"] = given["factor"] or keys.get("rope.scale_linear") or None  # Its first name.
    if given["rope_type"] in (None, "none"):
        given["rope_type"] = "linear" if given["factor"] and not given["rope_type"] else "default"
    rope |= {name: value for name, value in given.items() if value is not None}
    if rope.get("mscale_all_dim"):
        rope["mscale"] = keys.get("rope.scaling.mscale", 1)
    head_size = config.get("global_head_dim") or config["head_dim"]
    if (width := keys.get("rope.dimension_count") or head_size) != head_size:
        rope["partial_rotary_factor"] = width / head_size

    # Llama 3's scaling, and pairs that stand still, come as a divisor for each frequency.
    factors = [
        read_whole(file.tensors[name]).tolist() for name in ROPE_FACTORS if name in file.tensors
    ]
    if factors:
        if rope["rope_type"] not in ("default", "longrope"):
            raise Unreadable("scales its rope in two ways")
        rope |= {"rope_type": "longrope", "short_factor": factors[0], "long_factor": factors[-1]}
        rope.setdefault("attention_factor", rope.pop("attn_factor", 1))

    if form.windows_rotate_apart:
        theta = keys.get("rope.freq_base_swa", form.window_theta or rope["rope_theta"])
        return {FULL: rope, SLIDING: {"rope_type": "default", "rope_theta": theta}}
    return rope
