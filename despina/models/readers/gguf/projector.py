"""A GGUF model's `mmproj` file, as the keys and tensors that its checkpoint has for its tower."""

import json
import logging
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from despina.errors import SetupError, quoted
from despina.models.readers.gguf.audio_projector import AUDIO_PREFIXES, read_audio_tower
from despina.models.readers.gguf.file import GgufFile
from despina.models.readers.gguf.form import Json, Layer, Unreadable, rope_pairs
from despina.models.readers.gguf.ollama import embedded_projector
from despina.models.readers.tensors import Tensor, picked_rows, read_whole, reshaped
from despina.models.readers.weights import TOWERS
from despina.sources.files import read_json_object
from despina.sources.remote import RemoteFile

_log = logging.getLogger(__name__)

#: Stands beside the text model's config.json, with the keys of a multimodal checkpoint's.
TOWER_CONFIG = "tower_config.json"

_IN_LAYER = re.compile(r"v\.blk\.(\d{1,4})\.(.+)")
_AXES = re.compile(r"\.(dimension|mrope)_sections?$")
_FILTERS = {"lanczos": 1, "bilinear": 2, "bicubic": 3}


class _Draft(NamedTuple):
    """What every type's file says, for a `_Form`'s `finish` to add to."""

    #: Without "clip.vision." before them.
    keys: Json
    config: Json
    encoder: Json
    pixels: Json
    #: By their GGUF names: those outside the layers, and then each layer's.
    outside: Layer
    layers: list[Layer]
    #: The text model's config, and its file's keys.
    text: Json
    text_keys: Json


class _Form(NamedTuple):
    model_type: str
    #: The `model_type` of the text models that it may go with begins so.
    text_types: tuple[str, ...]
    #: Each config key, with its token.
    tokens: dict[str, str]
    #: The checkpoint's name for a layer, and for each module, inside the layers or not.
    layer: str
    names: dict[str, str]
    finish: Callable[[_Draft], None]


def add_projector(
    part: Path | RemoteFile | None, model: GgufFile, folder: Path
) -> dict[str, Tensor]:
    """Adds to the small files in `folder`, and gives the tower's tensors. Only headers are read.

    Without a file of its own, it may be inside the model's. One that cannot be used is left out.
    """
    try:
        if not (file := GgufFile.read([part]) if part else embedded_projector(model)):
            return {}
        text = read_json_object(folder / "config.json")
        config, pixels, tensors = _read(file, text, model.keys)
    except (SetupError, Unreadable, ArithmeticError, LookupError, TypeError, ValueError) as error:
        reason = str(error) if isinstance(error, SetupError | Unreadable) else repr(error)
        _log.warning("It will read only text, since its projector cannot be used: %s", reason)
        return {}
    files = {"config.json": text, TOWER_CONFIG: config, "preprocessor_config.json": pixels}
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents), "utf-8")
    return tensors


def _read(file: GgufFile, text: Json, text_keys: Json) -> tuple[Json, Json, dict[str, Tensor]]:
    keys = {re.sub(r"^clip\.(vision\.)?", "", key): value for key, value in file.keys.items()}
    if not (form := _FORMS.get(str(keys.get("projector_type")))):
        raise Unreadable(
            f"projectors of the type {quoted(str(keys.get('projector_type')))} are not read"
        )
    is_of_kind = text["model_type"].startswith(form.text_types)
    if not is_of_kind or keys["projection_dim"] != text["hidden_size"]:
        raise Unreadable("it belongs to another model")
    encoder = {
        "hidden_size": keys["embedding_length"],
        "intermediate_size": keys.get("feed_forward_length"),
        "num_hidden_layers": keys["block_count"],
        "num_attention_heads": keys["attention.head_count"],
        "patch_size": keys["patch_size"],
        "image_size": keys.get("image_size"),
    }
    tokens = text_keys["tokenizer.ggml.tokens"]
    # Converters drop the tokens that only hold a place, and any other does that as well.
    ids = {key: tokens.index(token) if token in tokens else 0 for key, token in form.tokens.items()}
    config = {"model_type": form.model_type, **ids}
    pixels = {"image_mean": keys["image_mean"], "image_std": keys["image_std"]}
    outside, layers = Layer(), dict[int, Layer]()
    for name, tensor in file.tensors.items():
        if found := _IN_LAYER.fullmatch(name):
            layers.setdefault(int(found[1]), Layer())[found[2]] = tensor
        elif not name.startswith(AUDIO_PREFIXES):
            outside[name] = tensor
    form.finish(_Draft(keys, config, encoder, pixels, outside, [*layers.values()], text, text_keys))
    config["vision_config"] = {key: value for key, value in encoder.items() if value is not None}
    tensors = {_renamed(name, form): tensor for name, tensor in outside.items()}
    # A name that is not known must not pass for the text model's.
    tensors = {n if TOWERS.match(n) else f"vision_tower.{n}": x for n, x in tensors.items()}
    for index, layer in layers.items():
        scope = f"{form.layer}.{index}."
        tensors |= {scope + _renamed(name, form): tensor for name, tensor in layer.items()}
    try:
        audio_keys, audio_tensors = read_audio_tower(keys, file.tensors, tokens)
    except (LookupError, ValueError) as error:
        _log.warning("It will not hear, since a part of its audio tower is missing: %r", error)
        return config, pixels, tensors
    return config | audio_keys, pixels, tensors | audio_tensors


def _renamed(name: str, form: _Form) -> str:
    stem, dot, suffix = name.rpartition(".")
    return form.names.get(name) or form.names.get(stem, stem) + dot + suffix


def _flatten_kernel(draft: _Draft) -> None:
    """The converter has made a convolution of a matrix whose columns are a patch's pixels."""
    kernel = draft.outside["v.patch_embd.weight"]
    size, shape = draft.encoder["patch_size"], (kernel.shape[0], math.prod(kernel.shape[1:]))
    draft.outside["v.patch_embd.weight"] = reshaped(
        kernel, shape, lambda each: each.reshape(-1, 3, size, size).transpose(0, 2, 3, 1)
    )


def _finish_siglip(draft: _Draft) -> None:
    for layer in draft.layers:
        # The first files have the two names the wrong way round.
        if layer["ffn_up.weight"].shape[1] != draft.encoder["hidden_size"]:
            for part in ("weight", "bias"):
                up, down = f"ffn_up.{part}", f"ffn_down.{part}"
                layer[up], layer[down] = layer[down], layer[up]
    draft.encoder["intermediate_size"] = draft.layers[0]["ffn_up.weight"].shape[0]


def _finish_idefics3(draft: _Draft) -> None:
    _finish_siglip(draft)
    tile = draft.keys["image_size"]
    draft.config["scale_factor"] = draft.keys["projector.scale_factor"]
    draft.pixels["max_image_size"] = {"longest_edge": tile}
    draft.pixels["size"] = {"longest_edge": draft.keys.get("preproc_image_size", 4 * tile)}
    if "video" in draft.keys.get("general.name", "").lower():
        draft.pixels["video_sampling"] = {"fps": 1, "max_frames": 64}


def _finish_gemma3(draft: _Draft) -> None:
    _finish_siglip(draft)
    keys, norm = draft.keys, draft.outside["mm.soft_emb_norm.weight"]
    side = keys["image_size"] // keys["patch_size"] // keys.get("projector.scale_factor", 4)
    draft.config["mm_tokens_per_image"] = side**2
    draft.pixels["size"] = dict.fromkeys(("height", "width"), keys["image_size"])
    draft.outside["mm.soft_emb_norm.weight"] = reshaped(norm, norm.shape, lambda each: each - 1)


def _finish_lfm2(draft: _Draft) -> None:
    _finish_siglip(draft)
    _flatten_kernel(draft)
    keys, config, outside = draft.keys, draft.config, draft.outside
    draft.encoder["num_patches"] = outside["v.position_embd.weight"].shape[0]
    config["downsample_factor"] = keys["projector.scale_factor"]
    config["projector_hidden_size"] = outside["mm.1.weight"].shape[0]
    config["projector_use_layernorm"] = "mm.input_norm.weight" in outside
    draft.pixels["resample"] = _FILTERS[keys.get("image_resize_algo", "bilinear")]
    for name in ("min_tiles", "max_tiles", "tile_size", "max_pixels_tolerance"):
        draft.pixels[name] = keys.get(f"preproc_{name}")


def _finish_pixtral(draft: _Draft) -> None:
    keys, heads = draft.keys, draft.encoder["num_attention_heads"]
    for layer in draft.layers if keys["general.architecture"] == "clip" else []:  # Not Ollama's.
        layer.config = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), heads)
        rope_pairs(layer)
    draft.outside.pop("v.token_embd.img_break", None)
    draft.encoder["hidden_act"] = "gelu" if keys.get("use_gelu") else "silu"
    draft.config["spatial_merge_size"] = keys["spatial_merge_size"]
    draft.config["multimodal_projector_bias"] = "mm.1.bias" in draft.outside
    draft.pixels["size"] = {"longest_edge": keys.get("preproc_image_size", keys["image_size"])}


def _finish_qwen(draft: _Draft) -> None:
    keys, encoder, outside = draft.keys, draft.encoder, draft.outside
    kernel, size = outside["v.patch_embd.weight"], keys["patch_size"]
    shape = (encoder["hidden_size"], 3, 2, size, size)
    if second := outside.pop("v.patch_embd.weight.1", None):  # Ollama keeps both frames in one.
        kernel = reshaped(kernel, shape, lambda first: np.stack([first, read_whole(second)], 2))
    outside["v.patch_embd.weight"] = reshaped(kernel, shape)
    for layer in draft.layers:
        for part in ("weight", "bias"):
            if f"attn_q.{part}" in layer:
                layer[f"attn_qkv.{part}"] = picked_rows(
                    [layer.pop(f"attn_{x}.{part}") for x in "qkv"]
                )
    taps = [index for index, is_tap in enumerate(keys.get("is_deepstack_layers", [])) if is_tap]
    for name in list(outside):
        if found := re.fullmatch(r"v\.deepstack\.(\d+)\.(.+)", name):
            merger = f"visual.deepstack_merger_list.{taps.index(int(found[1]))}"
            outside[f"{merger}.{found[2].replace('fc', 'linear_fc')}"] = outside.pop(name)
    encoder["deepstack_visual_indexes"] = keys.get("deepstack_visual_indexes", taps)
    encoder["intermediate_size"] = draft.layers[0]["ffn_up.weight"].shape[0]
    encoder["out_hidden_size"] = keys["projection_dim"]
    encoder["spatial_merge_size"] = keys["spatial_merge_size"]
    encoder["num_position_embeddings"] = outside["v.position_embd.weight"].shape[0]
    for key in filter(_AXES.search, draft.text_keys):
        draft.text["rope_parameters"]["mrope_section"] = draft.text_keys[key][:3]
    # A file that does not say gets llama.cpp's bounds.
    token_pixels = (keys["patch_size"] * keys["spatial_merge_size"]) ** 2
    draft.pixels["min_pixels"] = keys.get("image_min_pixels", 8 * token_pixels)
    draft.pixels["max_pixels"] = keys.get("image_max_pixels", 4096 * token_pixels)


def _finish_gemma4(draft: _Draft) -> None:
    _flatten_kernel(draft)
    draft.outside.pop("v.clamp_data", None)  # Ollama's second copy of the bounds.
    encoder, layer = draft.encoder, draft.layers[0]
    encoder["head_dim"] = layer["attn_q_norm.weight"].shape[0]
    encoder["num_key_value_heads"] = layer["attn_k.weight"].shape[0] // encoder["head_dim"]
    encoder["pooling_kernel_size"] = draft.keys.get("projector.scale_factor", 3)
    encoder["position_embedding_size"] = draft.outside["v.position_embd.weight"].shape[1]
    encoder["standardize"] = "v.std_bias" in draft.outside
    if not draft.text.get("hidden_size_per_layer_input"):  # The E forms are causal throughout.
        draft.text["use_bidirectional_attention"] = "vision"


def _finish_unified(draft: _Draft) -> None:
    outside, scale = draft.outside, draft.keys.get("projector.scale_factor", 3)
    by_pixel = np.arange(3 * (draft.keys["patch_size"] * scale) ** 2).reshape(3, -1).T.ravel()
    for name in ("v.patch_embd.weight", "v.patch_norm.1.weight", "v.patch_norm.1.bias"):
        outside[name] = reshaped(outside[name], outside[name].shape, lambda x: x[..., by_pixel])
    _, count, width = (table := outside["v.position_embd.weight"]).shape
    outside["v.position_embd.weight"] = reshaped(
        table, (count, 2, width), lambda x: x.swapaxes(0, 1)
    )
    draft.encoder.update(pooling_kernel_size=scale, mm_embed_dim=width, mm_posemb_size=count)
    draft.text.update(model_type="gemma4_unified_text", use_bidirectional_attention="vision")


def _attention(module: str, output: str) -> dict[str, str]:
    names = {f"attn_{letter}": f"{module}.{letter}_proj" for letter in "qkv"}
    return names | {"attn_out": f"{module}.{output}"}


def _gated_mlp(module: str) -> dict[str, str]:
    return {f"ffn_{part}": f"{module}.{part}_proj" for part in ("gate", "up", "down")}


_SIGLIP = _attention("self_attn", "out_proj") | {
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
    "v.patch_embd": "vision_tower.embeddings.patch_embedding",
    "v.position_embd": "vision_tower.embeddings.position_embedding",
    "v.post_ln": "vision_tower.post_layernorm",
}
_TWO_LINEARS = {f"mm.{number}": f"multi_modal_projector.linear_{number}" for number in (1, 2)}
_LAYERS = "vision_tower.encoder.layers"
_GEMMA4_TOKENS = {
    "boi_token_id": "<|image>",
    "eoi_token_id": "<image|>",
    "image_token_id": "<|image|>",
    "video_token_id": "<|video|>",
}
_GEMMA4_PROJECTION = {"mm.input_projection": "embed_vision.embedding_projection"}

#: By `clip.projector_type`.
_FORMS = {
    "idefics3": _Form(
        "idefics3",
        ("llama",),
        {"image_token_id": "<image>"},
        _LAYERS,
        _SIGLIP | {"mm.model.fc": "connector.modality_projection.proj"},
        _finish_idefics3,
    ),
    "gemma3": _Form(
        "gemma3",
        ("gemma3",),
        {
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
            "image_token_index": "<image_soft_token>",
        },
        _LAYERS,
        _SIGLIP
        | {
            "mm.input_projection": "multi_modal_projector.mm_input_projection",
            "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
        },
        _finish_gemma3,
    ),
    "lfm2": _Form(
        "lfm2_vl",
        ("lfm2",),
        {"image_token_id": "<image>"},
        _LAYERS,
        _SIGLIP | _TWO_LINEARS | {"mm.input_norm": "multi_modal_projector.layer_norm"},
        _finish_lfm2,
    ),
    "pixtral": _Form(
        "mistral3",
        ("mistral", "ministral", "llama"),
        {"image_token_id": "[IMG]"},
        "vision_tower.transformer.layers",
        {
            **_attention("attention", "o_proj"),
            **_gated_mlp("feed_forward"),
            **_TWO_LINEARS,
            "ln1": "attention_norm",
            "ln2": "ffn_norm",
            "v.patch_embd": "vision_tower.patch_conv",
            "v.pre_ln": "vision_tower.ln_pre",
            "mm.input_norm": "multi_modal_projector.norm",
            "mm.patch_merger": "multi_modal_projector.patch_merger.merging_layer",
        },
        _finish_pixtral,
    ),
    "qwen3vl_merger": _Form(
        "qwen3_vl",
        ("qwen3_vl", "qwen3_5"),
        {
            "image_token_id": "<|image_pad|>",
            "video_token_id": "<|video_pad|>",
            "vision_start_token_id": "<|vision_start|>",
            "vision_end_token_id": "<|vision_end|>",
        },
        "visual.blocks",
        {
            "attn_qkv": "attn.qkv",
            "attn_out": "attn.proj",
            "ln1": "norm1",
            "ln2": "norm2",
            "ffn_up": "mlp.linear_fc1",
            "ffn_down": "mlp.linear_fc2",
            "v.patch_embd": "visual.patch_embed.proj",
            "v.position_embd": "visual.pos_embed",
            "v.post_ln": "visual.merger.norm",
            "mm.0": "visual.merger.linear_fc1",
            "mm.2": "visual.merger.linear_fc2",
        },
        _finish_qwen,
    ),
    "gemma4v": _Form(
        "gemma4",
        ("gemma4",),
        _GEMMA4_TOKENS,
        _LAYERS,
        {
            **_attention("self_attn", "o_proj"),
            **_gated_mlp("mlp"),
            **_GEMMA4_PROJECTION,
            "attn_q_norm": "self_attn.q_norm",
            "attn_k_norm": "self_attn.k_norm",
            "ln1": "input_layernorm",
            "ln2": "pre_feedforward_layernorm",
            "attn_post_norm": "post_attention_layernorm",
            "ffn_post_norm": "post_feedforward_layernorm",
            "v.patch_embd": "vision_tower.patch_embedder.input_proj",
            "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
            "v.std_bias": "vision_tower.std_bias",
            "v.std_scale": "vision_tower.std_scale",
        },
        _finish_gemma4,
    ),
    "gemma4uv": _Form(
        "gemma4_unified",
        ("gemma4",),
        _GEMMA4_TOKENS,
        _LAYERS,
        {
            **_GEMMA4_PROJECTION,
            "v.patch_embd": "embed_vision.patch_dense",
            "v.patch_norm.1": "embed_vision.patch_ln1",
            "v.patch_norm.2": "embed_vision.patch_ln2",
            "v.patch_norm.3": "embed_vision.pos_norm",
            "v.position_embd.weight": "embed_vision.pos_embedding",
        },
        _finish_unified,
    ),
}
