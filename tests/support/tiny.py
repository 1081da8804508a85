"""Seeded random checkpoints of any size, for tests that need some model to run.

The weight names and shapes are written out apart from the converter's own. `families.py` has a
checkpoint of every family, in fixed sizes.
"""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.support.tiny_tokenizer import (
    CHATML,
    EOS_ID,
    byte_level_tokenizer,
    sentencepiece_tokenizer,
    write_tokenizer,
)

_LLAMA_SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
}
_SHAPES = {
    "llama": _LLAMA_SHAPE,
    "mistral": _LLAMA_SHAPE,
    "qwen2": _LLAMA_SHAPE,
    "qwen3": _LLAMA_SHAPE | {"head_dim": 64},
    "phi3": _LLAMA_SHAPE,
    "gemma3_text": _LLAMA_SHAPE | {"head_dim": 64, "tie_word_embeddings": True},
    "gpt2": {"n_embd": 128, "n_layer": 2, "n_head": 4, "n_positions": 256},
}
#: Every request is drawn from the model's own distribution, unless it says otherwise.
_PLAIN_SAMPLING = {"do_sample": True, "top_k": 0}


def tiny_checkpoint(
    path,
    family="llama",
    *,
    seed=0,
    dtype=np.float32,
    shards=1,
    sentencepiece=False,
    chat_template=CHATML,
    **config,
) -> Path:
    """Writes a checkpoint folder. `family` is a `model_type`; other keywords go to config.json.

    With an untied head, which is the default, greedy replies are varied printable text that does
    not end by itself.
    """
    tokenizer = sentencepiece_tokenizer() if sentencepiece else byte_level_tokenizer()
    config = {
        "model_type": family,
        "vocab_size": len(tokenizer["model"]["vocab"]),
        **_SHAPES[family],
        **config,
    }
    shapes = _gpt2_shapes(config) if family == "gpt2" else llama_shapes(config)
    weights = {name: random_weights(name, shape, family, seed) for name, shape in shapes.items()}
    if "lm_head.weight" in weights:
        _favour_printable_tokens(weights["lm_head.weight"], len(tokenizer["model"]["vocab"]))
    weights = {name: values.astype(dtype) for name, values in weights.items()}
    return write_checkpoint(path, config, weights, tokenizer, chat_template, shards)


def write_checkpoint(path, config, weights, tokenizer, chat_template, shards=1) -> Path:
    folder = Path(path)
    folder.mkdir(parents=True, exist_ok=True)
    token_ids = {"bos_token_id": 0, "eos_token_id": EOS_ID, "pad_token_id": 0}
    (folder / "config.json").write_text(json.dumps(token_ids | config))
    (folder / "generation_config.json").write_text(json.dumps(token_ids | _PLAIN_SAMPLING))
    write_tokenizer(folder, tokenizer, chat_template)
    if shards == 1:
        save_file(weights, folder / "model.safetensors")
        return folder
    files = [f"model-{shard + 1:05}-of-{shards:05}.safetensors" for shard in range(shards)]
    weight_map = {name: files[index % shards] for index, name in enumerate(weights)}
    for file in files:
        save_file({n: weights[n] for n in weights if weight_map[n] == file}, folder / file)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def random_weights(name, shape, family, seed):
    # NumPy promises that RandomState's numbers never change, and recorded logits rely on that.
    values = np.random.RandomState([seed, zlib.crc32(name.encode())]).standard_normal(shape)
    if name.endswith("bias"):
        return 0.3 * values
    if name.endswith("A_log"):
        return 2 * values - 2  # Some heads forget at once, and some remember the whole prompt.
    if len(shape) <= 1:
        return 0.3 * values + (0 if family == "gemma3_text" else 1)
    if any(table in name for table in ("embed_tokens", "wte", "wpe", "lm_head")):
        return 0.25 * values
    return values / np.sqrt(shape[0] if family == "gpt2" else shape[-1])


def _favour_printable_tokens(head, vocab_size):
    first_byte = 3
    head[: first_byte + ord(" ")] *= 0.1
    head[first_byte + ord("~") + 1 : first_byte + 256] *= 0.1
    head[vocab_size:] *= 2  # Rows past the tokenizer's end would win unless they are masked.


def llama_shapes(config):
    family, hidden, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries = config["num_attention_heads"] * head_dim
    keys = config["num_key_value_heads"] * head_dim
    if family == "phi3":
        linears = {
            "self_attn.qkv_proj": (queries + 2 * keys, hidden),
            "mlp.gate_up_proj": (2 * inner, hidden),
        }
    else:
        linears = {
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
        }
    linears |= {"self_attn.o_proj": (hidden, queries), "mlp.down_proj": (hidden, inner)}

    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if family in ("qwen3", "gemma3_text"):
        norms |= {"self_attn.q_norm": head_dim, "self_attn.k_norm": head_dim}
    if family == "gemma3_text":
        norms |= {"pre_feedforward_layernorm": hidden, "post_feedforward_layernorm": hidden}

    layer = {f"{name}.weight": shape for name, shape in linears.items()}
    layer |= {f"{name}.weight": (size,) for name, size in norms.items()}
    layer |= {f"{n}.bias": shape[:1] for n, shape in linears.items() if _has_bias(n, config)}
    shapes = _layers("model.layers", layer, config["num_hidden_layers"])
    shapes["model.embed_tokens.weight"] = (config["vocab_size"], hidden)
    shapes["model.norm.weight"] = (hidden,)
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    return shapes


def _has_bias(linear, config):
    if linear.startswith("mlp"):
        return config.get("mlp_bias", False)
    if config["model_type"] == "qwen2":
        return not linear.endswith("o_proj")
    return config.get("attention_bias", False)


def _gpt2_shapes(config):
    hidden = config["n_embd"]
    inner = config.get("n_inner") or 4 * hidden
    parts = {
        "ln_1": (hidden,),
        "attn.c_attn": (hidden, 3 * hidden),
        "attn.c_proj": (hidden, hidden),
        "ln_2": (hidden,),
        "mlp.c_fc": (hidden, inner),
        "mlp.c_proj": (inner, hidden),
    }
    layer = {f"{name}.weight": shape for name, shape in parts.items()}
    layer |= {f"{name}.bias": shape[-1:] for name, shape in parts.items()}
    return _layers("transformer.h", layer, config["n_layer"]) | {
        "transformer.wte.weight": (config["vocab_size"], hidden),
        "transformer.wpe.weight": (config["n_positions"], hidden),
        "transformer.ln_f.weight": (hidden,),
        "transformer.ln_f.bias": (hidden,),
    }


def _layers(prefix, layer, count):
    return {f"{prefix}.{i}.{name}": shape for i in range(count) for name, shape in layer.items()}
