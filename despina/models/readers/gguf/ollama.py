"""Ollama's own converter names some things otherwise than llama.cpp's, or leaves them out.

What only one family's files lack is in that family's `GgufForm`.
"""

import re
from dataclasses import replace

from gguf import PoolingType

from despina.models.readers.gguf.file import GgufFile

_ARCHITECTURES = {"gptoss": "gpt-oss", "olmo3": "olmo2", "nemotron_h_omni": "nemotron_h"}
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
            for pattern, replacement in _NAMES.items():
                name = re.sub(pattern, replacement, name)
            tensors[name] = tensor
            for key in (key for key, suffix in _SIZES.items() if name.endswith(suffix)):
                keys.setdefault(key, tensor.shape[-1])
    return replace(file, keys=keys, tensors=tensors)
