"""A tiny random checkpoint of each family that sees, and what Transformers made of each.

A new case is one entry in `TOWERS`. Then run scripts/references/record_towers.py.
"""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.support.families import CASES
from tests.support.pictures import noise
from tests.support.tiny import random_weights, write_checkpoint
from tests.support.tiny_tokenizer import byte_level_tokenizer

RECORDINGS = Path(__file__).parents[1] / "data/reference/towers"

_SPECIAL_TOKENS = (
    *("<image>", "<video>", "<|video|>", "<start>", "<end>", "<sound>", "<hush>"),
    *("<fake_token_around_image>", "<global-img>", "<row_1_col_1>", "<row_1_col_2>"),
    *("[IMG_BREAK]", "[IMG_END]", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"),
    *("<|img_row_1_col_1|>", "<|img_row_1_col_2|>", "<|img_row_2_col_1|>"),
)
TOKENIZER = byte_level_tokenizer(phrases=_SPECIAL_TOKENS)
for _token in TOKENIZER["added_tokens"]:
    _token["special"] = True
_IDS = TOKENIZER["model"]["vocab"]
IMAGE, START, END = _IDS["<image>"], _IDS["<start>"], _IDS["<end>"]

FRAME_RATE = 10


class Video(NamedTuple):
    width: int
    height: int
    num_frames: int

    @property
    def frames(self):
        return [noise(self.width, self.height, seed) for seed in range(self.num_frames)]


class Sound(NamedTuple):
    num_samples: int

    @property
    def samples(self):
        """As int16, at 16 kHz: a noise that swells and fades, over a rising tone."""
        at = np.arange(self.num_samples)
        hiss = np.random.RandomState(len(at)).randn(len(at)) * np.sin(at / 900) ** 2
        return (2000 * hiss + 4000 * np.sin(at**1.3 / 50)).astype(np.int16)


#: Each is one user message's parts.
PROMPTS = {
    "odd sizes": [noise(93, 41), "Which of it and", noise(30, 71, seed=1), " is the one?"],
    "small and large": ["Look:\n", noise(9, 13), noise(210, 150, seed=2), "\nand tell"],
    "video": ["See the ", Video(45, 30, 37), "and tell"],
    "sounds": ["Hear ", Sound(21_281), noise(20, 30), Sound(800), "and tell"],
}


class Seeing(NamedTuple):
    #: Without its `text_config`.
    config: dict
    text: dict
    image_processor: dict
    #: What its chat template writes for each kind of part.
    image: str = "<image>"
    video: str | None = None
    video_processor: dict | None = None

    @property
    def prompts(self):
        takes = {"video": self.video, "sounds": "audio_config" in self.config}
        return {name: parts for name, parts in PROMPTS.items() if takes.get(name, True)}

    @property
    def template(self):
        return (
            "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
            "{% if message.content is string %}{{ message.content }}{% else %}"
            "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
            f"{{% elif part.type == 'image' %}}{self.image}"
            f"{{% elif part.type == 'audio' %}}<sound>{{% else %}}{self.video}{{% endif %}}"
            "{% endfor %}{% endif %}{{ '<|im_end|>' }}{% endfor %}"
            "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
        )


@cache
def recording(name):
    return json.loads((RECORDINGS / f"{name}.json").read_text())


def seeded_weights(name, shapes=None):
    shapes = recording(name)["shapes"] if shapes is None else shapes
    family = TOWERS[name].text["model_type"]
    return {key: _weights(key, shape, family) for key, shape in shapes.items()}


def write_seeing(folder, name, shapes=None):
    case = TOWERS[name]
    text = case.text | {"vocab_size": len(_IDS)}
    if "vocab_size_per_layer_input" in text:
        text["vocab_size_per_layer_input"] = len(_IDS)
    weights = seeded_weights(name, shapes)
    config = case.config | {"text_config": text}
    folder = write_checkpoint(folder, config, weights, TOKENIZER, case.template)
    (folder / "preprocessor_config.json").write_text(json.dumps(case.image_processor))
    if case.video_processor:
        (folder / "video_preprocessor_config.json").write_text(json.dumps(case.video_processor))
    return folder


def _weights(name, shape, family):
    is_kernel = "patch" in name and len(shape) > 3
    rows = (shape[0], int(np.prod(shape[1:]))) if is_kernel else shape
    values = np.reshape(random_weights(name, rows, family, seed=0), shape)
    if name.endswith(("_min", "_max")):
        values = np.inf if "o_proj.output" in name else np.abs(values) + 0.5
        values = -values if name.endswith("_min") else values
    # So that a slip in the positions shows, and a tied model is not sure of its last token.
    factor = 5 if "pos" in name and len(shape) > 1 else 0.25 if "embed_tokens" in name else 1
    return np.asarray(values * factor, np.float32)


def _text(case, **changes):
    config = CASES[case].config()
    return config.get("text_config", config) | changes


_LAYERS = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4}
_ENCODER = _LAYERS | {"num_hidden_layers": 2, "num_attention_heads": 2}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.4, 0.5]}
_QWEN = {"depth": 3, "num_heads": 2, "out_hidden_size": 128, "num_position_embeddings": 36}
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [8, 5, 3]}
_QWEN_TEXT = {"head_dim": 32, "rope_parameters": _QWEN_ROPE}


def _qwen(model_type, text, **encoder):
    ids = {"image_token_id": IMAGE, "video_token_id": _IDS["<video>"]}
    ids |= {"vision_start_token_id": START, "vision_end_token_id": END}
    pixels = {"patch_size": 4, "merge_size": 2} | _COLOURS
    return Seeing(
        {"model_type": model_type, "vision_config": _LAYERS | _QWEN | encoder} | ids,
        text,
        pixels | {"size": {"shortest_edge": 500, "longest_edge": 6000}},
        "<start><image><end>",
        "<start><video><end>",
        pixels | {"size": {"shortest_edge": 500, "longest_edge": 7000}},
    )


def _gemma4(model_type, text, encoder, audio=None):
    ids = {"image_token_id": IMAGE, "video_token_id": _IDS["<|video|>"]}
    ids |= {"boi_token_id": START, "eoi_token_id": END}
    if audio:
        ids |= {"audio_token_id": _IDS["<sound>"], "boa_token_id": _IDS["<hush>"]}
        ids |= {"eoa_token_index": _IDS["[IMG_END]"], "audio_config": audio}
    pixels = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
    return Seeing(
        {"model_type": model_type, "vision_config": encoder | {"pooling_kernel_size": 2}} | ids,
        text,
        pixels | {"max_soft_tokens": 140},
        video="<|video|>",
        video_processor=pixels | {"num_frames": 3},
    )


def _gemma3(**pixels):
    ids = {"image_token_index": IMAGE, "boi_token_index": START, "eoi_token_index": END}
    encoder = {"vision_config": _ENCODER | {"image_size": 50}, "mm_tokens_per_image": 36}
    return Seeing(
        {"model_type": "gemma3"} | encoder | ids,
        _text("gemma3", sliding_window=20),
        {"size": {"height": 50, "width": 50}} | _COLOURS | pixels,
        "<start>",
    )


_GEMMA4 = _ENCODER | {"head_dim": 16, "num_key_value_heads": 2, "position_embedding_size": 64}
_CONFORMER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_CONFORMER |= {"subsampling_conv_channels": [16, 8], "output_proj_dims": 48}
_PAN_AND_SCAN = {
    "do_pan_and_scan": True,
    "pan_and_scan_min_crop_size": 25,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}

TOWERS = {
    "smolvlm": Seeing(
        {"model_type": "smolvlm", "vision_config": _ENCODER | {"image_size": 32}}
        | {"scale_factor": 2, "image_token_id": IMAGE},
        _text("llama2"),
        {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
        | {"video_sampling": {"fps": 1, "max_frames": 22, "video_size": {"longest_edge": 32}}},
        video="<video>",
    ),
    "qwen3_5": _qwen("qwen3_5", _text("qwen3_5")),
    "qwen3_5_moe": _qwen("qwen3_5_moe", _text("qwen3_5_moe")),
    "qwen3_vl": _qwen(
        "qwen3_vl",
        _text("qwen3", model_type="qwen3_vl_text", num_hidden_layers=3, **_QWEN_TEXT),
        deepstack_visual_indexes=[1, 0],
    ),
    "qwen3_vl_moe": _qwen(
        "qwen3_vl_moe",
        _text("qwen3_moe-plain", model_type="qwen3_vl_moe_text", **_QWEN_TEXT)
        | {"moe_intermediate_size": 48},
        deepstack_visual_indexes=[0, 1, 2, 7],
    ),
    "gemma3": _gemma3(),
    "gemma3-crops": _gemma3(**_PAN_AND_SCAN),
    "gemma4-e": _gemma4(
        "gemma4", _text("gemma4"), _GEMMA4 | {"use_clipped_linears": True}, _CONFORMER
    ),
    "gemma4": _gemma4(
        "gemma4",
        _text("gemma4_text-moe", use_bidirectional_attention="vision"),
        _GEMMA4 | {"standardize": True, "num_key_value_heads": 1},
    ),
    "gemma4-ahead": _gemma4(
        "gemma4",
        _text("gemma4"),
        _GEMMA4,
        _CONFORMER
        | {"attention_chunk_size": 2, "attention_context_left": 9, "attention_context_right": 3}
        | {"conv_kernel_size": 3, "attention_logit_cap": 2.0, "use_clipped_linears": False}
        | {"subsampling_conv_channels": [128, 4]},
    ),
    "gemma4_unified": _gemma4(
        "gemma4_unified",
        _text("gemma4_unified", sliding_window=150),
        {"patch_size": 4, "mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 40},
        {"audio_embed_dim": 640},
    ),
    "mistral3": Seeing(
        {"model_type": "mistral3", "vision_config": _ENCODER | {"hidden_act": "silu"}}
        | {"image_token_index": IMAGE},
        _text("mistral3"),
        {"size": {"longest_edge": 80}},
    ),
    "lfm2_vl": Seeing(
        {"model_type": "lfm2_vl", "vision_config": _ENCODER | {"num_patches": 9, "patch_size": 16}}
        | {"image_token_id": IMAGE, "projector_hidden_size": 40},
        _text("lfm2_vl"),
        {"tile_size": 64, "max_tiles": 6, "min_image_tokens": 2, "max_image_tokens": 9},
    ),
}
