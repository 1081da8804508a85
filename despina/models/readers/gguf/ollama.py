"""Ollama's own converter names some things otherwise than llama.cpp's, or leaves them out.

What only one family's files lack is in that family's `GgufForm`.
"""

import re
from dataclasses import replace

from gguf import PoolingType

from despina.models.readers.gguf.file import GgufFile

_ARCHITECTURES = {"gptoss": "gpt-oss", "olmo3": "olmo2", "nemotron_h_omni": "nemotron_h"}
_ARCHITECTURES |= {"glm4moelite": "deepseek2"}
#: Towers and draft heads, which it keeps in the model's own file.
_NOT_THE_TEXT_MODEL = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")
#: Each pattern of a tensor's name, with its replacement.
_NAMES = {
    r"^dense\.0\.": "dense_2.",
    r"^dense\.1\.": "dense_3.",
    r"^norm\.": "output_norm.",
    r"\.attn_out\.": ".attn_output.",
    r"\.attn_sinks$": ".attn_sinks.weight",
    r"\.ssm_dt$": ".ssm_dt.bias",
    r"\.ffn_latent_in\.": ".ffn_latent_down.",
    r"\.ffn_latent_out\.": ".ffn_latent_up.",
    r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale",
}
#: Each of its keys, with llama.cpp's.
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
    "norm_top_k_prob": "expert_weights_norm",
}
#: It writes these as 0 or "" where the checkpoint has none.
_MAY_BE_UNSET = re.compile(
    r"feed_forward_length|rope\.(freq_base|scaling\.(?!finetuned|yarn_tr).*)"
)
#: Sizes that it leaves out, each with a tensor whose last axis has it.
_SIZES = {
    "expert_feed_forward_length": "ffn_down_exps.weight",
    "moe_latent_size": "ffn_latent_up.weight",
}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_QWEN_PROJECTOR: dict[str, object] = {"projector_type": "qwen3vl_merger", **_HALVES}
#: By architecture, the keys of an `mmproj` file that it leaves unsaid.
_PROJECTORS: dict[str, dict[str, object]] = {
    "gemma3": {"projector_type": "gemma3", **_HALVES},
    "gemma4": {"projector_type": "gemma4v", "image_mean": None, "image_std": None},
    "mistral3": {"projector_type": "pixtral", "image_mean": None, "image_std": None},
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"), _QWEN_PROJECTOR),
}
_PROJECTOR_KEYS = {"shortest_edge": "image_min_pixels", "longest_edge": "image_max_pixels"}
_PROJECTOR_NAMES = {
    r"^v\.patch_(embed|embedding|conv)\.": "v.patch_embd.",
    r"^v\.(pos_embed|position_embedding)\.": "v.position_embd.",
    r"^v\.(post_layernorm|merger\.norm)\.": "v.post_ln.",
    r"^v\.encoder_norm\.": "v.pre_ln.",
    r"^v\.merger\.linear_fc1\.": "mm.0.",
    r"^v\.merger\.linear_fc2\.": "mm.2.",
    r"^v\.deepstack_merger\.": "visual.deepstack_merger_list.",
    r"\.(layer_norm1|norm1|attn_norm)\.": ".ln1.",
    r"^(v\..*)\.(layer_norm2|norm2|ffn_norm)\.": r"\1.ln2.",
    r"\.attn_output\.": ".attn_out.",
    r"\.mlp\.(linear_)?fc1\.": ".ffn_up.",
    r"\.mlp\.(linear_)?fc2\.": ".ffn_down.",
    r"^mm\.(mm|linear)_": "mm.",
    r"^mm\.norm\.": "mm.input_norm.",
    r"\.(merging_layer|linear)\.": ".",
    r"^a\.pre_encode\.out\.": "a.input_projection.",
    r"^mm\.a\.fc\.": "a.pre_encode.out.",
    r"^(a\.blk\.\d+)\.ln1\.": r"\1.attn_pre_norm.",
    r"^(a\.blk\.\d+)\.ln2\.": r"\1.attn_post_norm.",
    r"\.layer_pre_norm\.": ".ln2.",
    r"\.linear_pos\.": ".attn_k_rel.",
}


def embedded_projector(file: GgufFile) -> GgufFile | None:
    """The towers in a model's own file, spelled as an `mmproj` file."""
    architecture = str(file.keys.get("general.architecture"))
    if architecture not in _PROJECTORS or f"{architecture}.vision.block_count" not in file.keys:
        return None
    keys = _PROJECTORS[architecture] | {
        "general.architecture": architecture,
        "projection_dim": file.keys[f"{architecture}.embedding_length"],
        "spatial_merge_size": file.keys.get(f"{architecture}.spatial_merge_size"),
    }
    for key, value in file.keys.items():
        if value and (own := key.removeprefix(f"{architecture}.")).startswith(
            ("vision.", "audio.")
        ):
            own = own.removeprefix("vision.")
            keys[_PROJECTOR_KEYS.get(own, own)] = value
    if "gemma4.audio.block_count" in file.keys:
        keys["audio.projector_type"] = "gemma4a"
    tensors = {
        _respelled(name, _PROJECTOR_NAMES): tensor
        for name, tensor in file.tensors.items()
        if name.startswith(("v.", "a.", "mm."))
    }
    return replace(file, keys=keys, tensors=tensors)


def _respelled(name: str, patterns: dict[str, str]) -> str:
    for pattern, replacement in patterns.items():
        name = re.sub(pattern, replacement, name)
    return name


def in_usual_spelling(file: GgufFile) -> GgufFile:
    """Any file as llama.cpp would have written it, but with no "<architecture>." before a key."""
    architecture = str(file.keys.get("general.architecture"))
    keys = {key.removeprefix(f"{architecture}."): value for key, value in file.keys.items()}
    keys = {usual: keys[own] for own, usual in _KEYS.items() if own in keys} | keys
    keys = {key: value for key, value in keys.items() if value or not _MAY_BE_UNSET.fullmatch(key)}
    keys["general.architecture"] = _ARCHITECTURES.get(architecture, architecture)
    if architecture == "gemma3" and "dense.0.weight" in file.tensors:
        keys["general.architecture"] = "gemma-embedding"
        keys.setdefault("pooling_type", PoolingType.MEAN)
    if keys.get("tokenizer.ggml.pre") in ("", "default"):  # It knows only a few by name.
        del keys["tokenizer.ggml.pre"]

    tensors = {}
    for name, tensor in file.tensors.items():
        if not name.startswith(_NOT_THE_TEXT_MODEL):
            name = _respelled(name, _NAMES)
            tensors[name] = tensor
            for key in (key for key, suffix in _SIZES.items() if name.endswith(suffix)):
                keys.setdefault(key, tensor.shape[-1])
    return replace(file, keys=keys, tensors=tensors)
