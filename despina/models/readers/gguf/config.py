"""The config.json that a GGUF file's keys and tensors stand for."""

from collections.abc import Callable
from typing import Any

from despina.errors import SetupError
from despina.models.family import FULL, LINEAR, MAX_LAYERS, SLIDING
from despina.models.readers.gguf.architecture import Architecture
from despina.models.readers.gguf.file import GgufFile
from despina.models.readers.tensors import read_whole

Json = dict[str, Any]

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
_UNIMPLEMENTED = {"prism.hadamard.version", "rope.scaling.alpha"}
_GEMMA3_27B_LAYERS = 62


def read_config(file: GgufFile, architecture: Architecture) -> Json:
    prefix = f"{architecture.name}."
    keys: Json = {key.removeprefix(prefix): value for key, value in file.keys.items()}
    if keys.get("pooling_type"):
        raise SetupError(
            f"{file.path} is an embedding model or a reranker, and only GGUF models that write "
            "text are read. Give its safetensors checkpoint."
        )
    for key in sorted(keys.keys() & _UNIMPLEMENTED):
        raise SetupError(
            f"{file.path} sets {key}, which Despina does not implement. Choose another file."
        )
    config: Json = {"sliding_window": None} | architecture.config
    for name, key in architecture.keys.items():
        if key in keys:
            config[name] = keys[key] if name == "no_rope_layers" else _of_first_layer(keys[key])
    stored = {name.split(".", 2)[-1] for name in file.tensors if name.startswith("blk.")}
    stored |= {"attn_q.bias"} if "attn_qkv.bias" in stored else set()
    config |= {flag: tensor in stored for flag, tensor in architecture.flags.items()}
    # Layers after the last one draft tokens, for servers that use them.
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
    config["layer_types"] = _layer_types(file, architecture, keys, config)
    config["rope_parameters"] = _rope_parameters(file, architecture, keys, config)
    derive = _DERIVED.get(config["model_type"])
    return config | derive(keys, config, file) if derive else config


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


def _layer_types(file: GgufFile, architecture: Architecture, keys: Json, config: Json) -> list[str]:
    pattern = keys.get("attention.sliding_window_pattern", architecture.window_period)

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


def _rope_parameters(file: GgufFile, architecture: Architecture, keys: Json, config: Json) -> Json:
    given = {name: keys.get(f"rope.{key}") for name, key in architecture.rope_keys.items()}
    rope: Json = {"rope_theta": 10_000.0} | architecture.rope
    given["factor"] = given["factor"] or keys.get("rope.scale_linear") or None  # Its first name.
    if given["rope_type"] in (None, "none"):
        given["rope_type"] = "linear" if given["factor"] and not given["rope_type"] else "default"
    rope |= {name: value for name, value in given.items() if value is not None}
    if rope.get("mscale_all_dim"):
        rope["mscale"] = 1
    head_size = config.get("global_head_dim") or config["head_dim"]
    if (width := keys.get("rope.dimension_count") or head_size) != head_size:
        rope["partial_rotary_factor"] = width / head_size

    # Llama 3's scaling, and pairs that stand still, come as a divisor for each frequency.
    factors = [
        read_whole(file.tensors[name]).tolist() for name in ROPE_FACTORS if name in file.tensors
    ]
    if factors:
        if rope["rope_type"] not in ("default", "longrope"):
            raise ValueError("its rope is scaled in two ways")
        rope |= {"rope_type": "longrope", "short_factor": factors[0], "long_factor": factors[-1]}
        rope.setdefault("attention_factor", rope.pop("attn_factor", 1))

    if architecture.windows_rotate_apart:
        theta = keys.get("rope.freq_base_swa", architecture.window_theta or rope["rope_theta"])
        return {FULL: rope, SLIDING: {"rope_type": "default", "rope_theta": theta}}
    return rope


# What follows derives the keys that a model type has no GGUF key for. Each function is given the
# file's keys, the config so far, and the file.


def _llama(keys: Json, config: Json, file: GgufFile) -> Json:
    return {"model_type": "mixtral"} if config.get("num_experts") else {}


def _mistral(keys: Json, config: Json, file: GgufFile) -> Json:
    if not (beta := keys.get("attention.temperature_scale")):
        return {}
    rope = config["rope_parameters"] | {"llama_4_scaling_beta": beta}
    return {"model_type": "ministral3", "rope_parameters": rope}


def _gemma3(keys: Json, config: Json, file: GgufFile) -> Json:
    is_27b = config["num_hidden_layers"] == _GEMMA3_27B_LAYERS
    width = config["hidden_size"] // config["num_attention_heads"]
    return {"query_pre_attn_scalar": width if is_27b else config["head_dim"]}


def _gemma4(keys: Json, config: Json, file: GgufFile) -> Json:
    def by_layer(key: str) -> list[int]:
        value = keys[key]
        return value if isinstance(value, list) else [value] * config["num_hidden_layers"]

    kv_heads, sizes = by_layer("attention.head_count_kv"), by_layer("feed_forward_length")
    head_sizes = {FULL: config["global_head_dim"], SLIDING: config["head_dim"]}
    first_full = config["layer_types"].index(FULL)
    return {
        "attention_k_eq_v": not any(
            f"blk.{first_full}.{name}.weight" in file.tensors for name in ("attn_v", "attn_qkv")
        ),
        "per_layer_config": {
            str(index): {"head_dim": head_sizes[kind], "num_key_value_heads": kv_heads[index]}
            for index, kind in enumerate(config["layer_types"])
        },
        "use_double_wide_mlp": sizes[-1] > sizes[0],
        "vocab_size_per_layer_input": config["vocab_size"],
    }


def _gpt2(keys: Json, config: Json, file: GgufFile) -> Json:
    """The converter writes four times the width, whatever the size is."""
    return {"n_inner": file.tensors["blk.0.ffn_up.weight"].shape[0]}


def _granite(keys: Json, config: Json, file: GgufFile) -> Json:
    rotates = keys.get("rope.scaling.finetuned", True)  # That is how the converter says so.
    if config["model_type"] != "granitemoehybrid":
        if not rotates:
            raise ValueError("only Granite's hybrids are read without a rope")
        return {}
    return {
        "position_embedding_type": "rope" if rotates else "nope",
        "mamba_expand": keys["ssm.inner_size"] // config["hidden_size"],
    }


def _nemotron_h(keys: Json, config: Json, file: GgufFile) -> Json:
    return {"mamba_head_dim": keys["ssm.inner_size"] // config["mamba_num_heads"]}


def _delta_net(keys: Json, config: Json, file: GgufFile) -> Json:
    return {"linear_value_head_dim": keys["ssm.inner_size"] // config["linear_num_value_heads"]}


_DERIVED: dict[str, Callable[[Json, Json, GgufFile], Json]] = {
    "llama": _llama,
    "mistral": _mistral,
    "gemma3_text": _gemma3,
    "gemma4_text": _gemma4,
    "gpt2": _gpt2,
    "nemotron_h": _nemotron_h,
    **dict.fromkeys(("granite", "granitemoeshared", "granitemoehybrid"), _granite),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), _delta_net),
}
