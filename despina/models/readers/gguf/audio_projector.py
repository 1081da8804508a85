"""The audio tower in Gemma 4's `mmproj` file, as the keys and tensors that its checkpoint has."""

import re
from collections.abc import Mapping

import numpy as np

from despina.models.readers.gguf.form import Json
from despina.models.readers.tensors import Tensor, reshaped

#: What the names of its tensors begin with.
AUDIO_PREFIXES = ("a.", "mm.a.")

_TOKENS = {"audio_token_id": "<|audio|>", "boa_token_id": "<|audio>", "eoa_token_index": "<audio|>"}
_STEM = "audio_tower.subsample_conv_projection"
_OUTSIDE = {
    **{f"a.conv1d.{index}": f"{_STEM}.layer{index}.conv" for index in (0, 1)},
    **{f"a.conv1d.{index}.norm": f"{_STEM}.layer{index}.norm" for index in (0, 1)},
    "a.input_projection": f"{_STEM}.input_proj_linear",
    "a.pre_encode.out": "audio_tower.output_proj",
    "mm.a.input_projection": "embed_audio.embedding_projection",
}
_FEED_FORWARD = {
    "ffn_norm": "pre_layer_norm",
    "ffn_up": "ffw_layer_1",
    "ffn_down": "ffw_layer_2",
    "ffn_post_norm": "post_layer_norm",
}
_IN_LAYER = {
    **{name: f"feed_forward1.{module}" for name, module in _FEED_FORWARD.items()},
    **{f"{name}_1": f"feed_forward2.{module}" for name, module in _FEED_FORWARD.items()},
    **{f"attn_{letter}": f"self_attn.{letter}_proj" for letter in "qkv"},
    "attn_out": "self_attn.post",
    "attn_k_rel": "self_attn.relative_k_proj",
    "attn_pre_norm": "norm_pre_attn",
    "attn_post_norm": "norm_post_attn",
    "conv_norm": "lconv1d.pre_layer_norm",
    "conv_pw1": "lconv1d.linear_start",
    "conv_dw": "lconv1d.depthwise_conv1d",
    "norm_conv": "lconv1d.conv_norm",
    "conv_pw2": "lconv1d.linear_end",
    "ln2": "norm_out",
}


def read_audio_tower(
    keys: Json, stored: Mapping[str, Tensor], tokens: list[str]
) -> tuple[Json, dict[str, Tensor]]:
    """`keys` have lost their "clip.". Gives nothing for a file that has no such tower."""
    if keys.get("audio.projector_type") not in ("gemma4a", "gemma4ua"):
        return {}, {}
    tensors = dict(
        _as_in_checkpoint(n, x) for n, x in stored.items() if n.startswith(AUDIO_PREFIXES)
    )
    width = stored["mm.a.input_projection.weight"].shape[1]
    encoder: Json = {"audio_embed_dim": width}
    if keys["audio.projector_type"] == "gemma4a":
        encoder = {
            "hidden_size": keys["audio.embedding_length"],
            "num_hidden_layers": keys["audio.block_count"],
            "num_attention_heads": keys["audio.attention.head_count"],
            "subsampling_conv_channels": [stored[f"a.conv1d.{n}.weight"].shape[0] for n in (0, 1)],
            "conv_kernel_size": stored["a.blk.0.conv_dw.weight"].shape[-1],
            "output_proj_dims": width,
        }
    ids = {key: tokens.index(token) for key, token in _TOKENS.items()}
    return {"audio_config": encoder, **ids}, tensors


def _as_in_checkpoint(name: str, tensor: Tensor) -> tuple[str, Tensor]:
    stem, _, suffix = name.rpartition(".")
    if not (found := re.fullmatch(r"a\.blk\.(\d+)\.(.+)", stem)):
        return f"{_OUTSIDE.get(stem, f'audio_tower.{stem}')}.{suffix}", tensor
    layer, module = f"audio_tower.layers.{found[1]}", found[2]
    if module == "per_dim_scale":  # The converter has applied softplus.
        undone = reshaped(tensor, tensor.shape, lambda x: x + np.log(-np.expm1(-x)))
        return f"{layer}.self_attn.{module}", undone
    if module == "conv_dw":
        tensor = reshaped(tensor, (tensor.shape[0], 1, tensor.shape[-1]))
    return f"{layer}.{_IN_LAYER.get(module, module)}.{suffix}", tensor
