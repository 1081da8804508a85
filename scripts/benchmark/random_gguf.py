"""Writes a Q4_K_M file of a published model's shape, with random weights, at the disk's speed.

python -m scripts.benchmark.random_gguf qwen3-30b-a3b|gemma-4-e2b [--layers N]
"""

import argparse
import json
import math
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType
from huggingface_hub import hf_hub_download

from despina.machine import cache_folder
from tests.support.gguf_blocks import random_blocks

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: Of the random rows that a matrix repeats. It is prime, so that no two experts are alike.
_NUM_ROWS = 1021
#: With larger ones, all tokens would soon look alike, and choose the same few experts.
_NORMS = {"attn_norm": 0.001, "ffn_norm": 0.02}

#: The architecture, its keys, and each tensor's shape and type.
Shape = tuple[str, dict[str, object], dict[str, tuple[tuple[int, ...], Type]]]


def qwen3_30b_a3b(num_layers: int = 48) -> Shape:
    width, inner, experts, vocabulary = 2048, 768, 128, 151936
    keys = {
        "block_count": num_layers,
        "context_length": 40960,
        "embedding_length": width,
        "feed_forward_length": 6144,
        "expert_feed_forward_length": inner,
        "expert_count": experts,
        "expert_used_count": 8,
        "attention.head_count": 32,
        "attention.head_count_kv": 4,
        "attention.key_length": 128,
        "attention.value_length": 128,
    }
    tensors = {
        "token_embd": ((vocabulary, width), Type.Q4_K),
        "output": ((vocabulary, width), Type.Q6_K),
        "output_norm": ((width,), Type.F32),
    }
    for index in range(num_layers):
        finer = Type.Q4_K if index % 2 else Type.Q6_K
        layer = _attention(width, 32, 4, 128) | {
            "ffn_norm": ((width,), Type.F32),
            "ffn_gate_inp": ((experts, width), Type.F32),
            "ffn_gate_exps": ((experts, inner, width), Type.Q4_K),
            "ffn_up_exps": ((experts, inner, width), Type.Q4_K),
            "ffn_down_exps": ((experts, width, inner), finer),
        }
        tensors |= {f"blk.{index}.{name}": each for name, each in layer.items()}
    return "qwen3moe", keys, tensors


def gemma_4_e2b(num_layers: int = 35) -> Shape:
    width, vocabulary, own_width, num_kv_layers = 1536, 262144, 256, 15
    has_window = [bool((index + 1) % 5) for index in range(num_layers)]
    sizes = [6144 if index < num_kv_layers else 12288 for index in range(num_layers)]
    keys = {
        "block_count": num_layers,
        "context_length": 131072,
        "embedding_length": width,
        "embedding_length_per_layer_input": own_width,
        "feed_forward_length": sizes,
        "attention.head_count": 8,
        "attention.head_count_kv": 1,
        "attention.key_length": 512,
        "attention.key_length_swa": 256,
        "attention.sliding_window": 512,
        "attention.sliding_window_pattern": has_window,
        "attention.shared_kv_layers": num_layers - num_kv_layers,
        "final_logit_softcapping": 30.0,
    }
    tensors = {
        "token_embd": ((vocabulary, width), Type.Q6_K),
        "output_norm": ((width,), Type.F32),
        "per_layer_token_embd": ((vocabulary, num_layers * own_width), Type.Q4_K),
        "per_layer_model_proj": ((num_layers * own_width, width), Type.Q4_K),
        "per_layer_proj_norm": ((own_width,), Type.F32),
    }
    norms = ("post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm")
    for index, size in enumerate(sizes):
        layer = _attention(width, 8, 1, 256 if has_window[index] else 512) | {
            **dict.fromkeys(norms, ((width,), Type.F32)),
            "ffn_gate": ((size, width), Type.Q4_K),
            "ffn_up": ((size, width), Type.Q4_K),
            "ffn_down": ((width, size), Type.Q4_K if index % 2 else Type.Q6_K),
            "inp_gate": ((own_width, width), Type.Q4_K),
            "proj": ((width, own_width), Type.Q4_K),
            "layer_output_scale": ((1,), Type.F32),
        }
        tensors |= {f"blk.{index}.{name}": each for name, each in layer.items()}
    return "gemma4", keys, tensors


SHAPES = {"qwen3-30b-a3b": qwen3_30b_a3b, "gemma-4-e2b": gemma_4_e2b}


def random_gguf(name: str, num_layers: int | None = None) -> Path:
    """It is kept in the cache folder."""
    architecture, keys, tensors = SHAPES[name](*filter(None, [num_layers]))
    path = cache_folder("benchmark") / f"{name}-{keys['block_count']}-layers.gguf"
    if path.exists():
        return path
    writer = gguf.GGUFWriter(partial := path.with_suffix(".partial"), architecture)
    keys |= {"rope.freq_base": 1e6, "attention.layer_norm_rms_epsilon": 1e-6}
    for key, value in keys.items():
        kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(f"{architecture}.{key}", value, kind)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    _add_tokenizer(writer, tensors["token_embd"][0][0])
    for module, (shape, kind) in tensors.items():
        num_bytes = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(f"{module}.weight", shape, np.dtype("f4"), num_bytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    random = np.random.default_rng(0)
    with partial.open("ab") as file:
        for module, (shape, kind) in tensors.items():
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            if len(shape) == 1:
                file.write(np.full(shape, _NORMS.get(module.rpartition(".")[2], 1), np.float32))
                continue
            rows = random.permutation(_random_rows(kind, shape[-1]))
            for left in range(math.prod(shape[:-1]), 0, -_NUM_ROWS):
                file.write(rows[:left])
    return partial.rename(path)


def _attention(width: int, heads: int, kv_heads: int, size: int) -> dict:
    return {
        "attn_norm": ((width,), Type.F32),
        "attn_q": ((heads * size, width), Type.Q4_K),
        "attn_k": ((kv_heads * size, width), Type.Q4_K),
        "attn_v": ((kv_heads * size, width), Type.Q4_K),
        "attn_q_norm": ((size,), Type.F32),
        "attn_k_norm": ((size,), Type.F32),
        "attn_output": ((width, heads * size), Type.Q4_K),
    }


@cache
def _random_rows(kind: Type, width: int) -> np.ndarray:
    return random_blocks(kind, (_NUM_ROWS, width))


def _add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    """SmolLM2's, filled up with made-up words."""
    stored, config = (
        json.loads(Path(hf_hub_download(TOKENIZER, name)).read_bytes())
        for name in ("tokenizer.json", "tokenizer_config.json")
    )
    ids, num_special = stored["model"]["vocab"], len(stored["added_tokens"])
    kinds = [gguf.TokenType.CONTROL] * num_special + [gguf.TokenType.NORMAL] * (size - num_special)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get) + [f"Ġword{i}" for i in range(len(ids), size)])
    writer.add_token_types(kinds)
    writer.add_token_merges(stored["model"]["merges"])
    writer.add_bos_token_id(ids[config["bos_token"]])
    writer.add_eos_token_id(ids[config["eos_token"]])
    writer.add_chat_template(config["chat_template"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--layers", type=int)
    arguments = parser.parse_args()
    print(random_gguf(arguments.shape, arguments.layers))
