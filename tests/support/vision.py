"""A tiny random Idefics3 checkpoint, and the cases whose right answers Transformers recorded."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import load_file

from tests.support.pictures import GREEN, as_part, noise, shapes
from tests.support.tiny import random_weights, tiny_checkpoint, write_checkpoint
from tests.support.tiny_tokenizer import byte_level_tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
RECORDING = Path(__file__).parents[1] / "data/reference/images.json"

TILE_SIZE = 32
TOKENS_PER_TILE = 16

_SPECIAL_TOKENS = (
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    "<end_of_utterance>",
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
)
# Like SmolVLM's first template, it would silently drop a message whose content is a string.
_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + ':' }}"
    "{% for part in message.content %}{% if part.type == 'image' %}{{ '<image>' }}"
    "{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}"
    "{{ '<|im_end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant:' }}{% endif %}"
)
_ENCODER = {
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": TILE_SIZE,
    "patch_size": 4,
}
_PREPROCESSOR = {
    "image_processor_type": "Idefics3ImageProcessor",
    "size": {"longest_edge": 3 * TILE_SIZE},
    "max_image_size": {"longest_edge": TILE_SIZE},
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.4, 0.5],
}


def tiny_vision_checkpoint(path) -> Path:
    tokenizer = byte_level_tokenizer(phrases=_SPECIAL_TOKENS)
    for token in tokenizer["added_tokens"]:
        token["special"] = True
    vocab = tokenizer["model"]["vocab"]
    folder = tiny_checkpoint(path, vocab_size=len(vocab))
    text_config = json.loads((folder / "config.json").read_text())
    weights = {
        name.replace("model.", "model.text_model."): values
        for name, values in load_file(folder / "model.safetensors").items()
    }
    weights["lm_head.weight"][vocab["<image>"] :] *= 0.05  # Replies are then plain text.
    for name, shape in _encoder_shapes(text_config["hidden_size"]).items():
        rows = shape if len(shape) == 1 else (shape[0], int(np.prod(shape[1:])))
        weights[name] = random_weights(name, rows, "llama", 0).reshape(shape).astype(np.float32)
    config = {
        "model_type": "idefics3",
        "text_config": text_config,
        "vision_config": _ENCODER,
        "scale_factor": 2,
        "image_token_id": vocab["<image>"],
    }
    write_checkpoint(folder, config, weights, tokenizer, _TEMPLATE)
    (folder / "preprocessor_config.json").write_text(json.dumps(_PREPROCESSOR))
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": TOKENS_PER_TILE}))
    return folder


def _encoder_shapes(text_width):
    width, inner = _ENCODER["hidden_size"], _ENCODER["intermediate_size"]
    layer = {f"self_attn.{name}_proj": (width, width) for name in ("q", "k", "v", "out")}
    layer |= {"mlp.fc1": (inner, width), "mlp.fc2": (width, inner)}
    layer |= {"layer_norm1": (width,), "layer_norm2": (width,)}
    modules = {f"encoder.layers.{i}.{name}": shape for i in (0, 1) for name, shape in layer.items()}
    modules |= {"embeddings.patch_embedding": (width, 3, 4, 4), "post_layernorm": (width,)}
    return {
        **{f"model.vision_model.{name}.weight": shape for name, shape in modules.items()},
        **{f"model.vision_model.{name}.bias": shape[:1] for name, shape in modules.items()},
        "model.vision_model.embeddings.position_embedding.weight": (64, width),
        "model.connector.modality_projection.proj.weight": (text_width, 4 * width),
    }


@dataclass(frozen=True)
class Case:
    #: Each is a role, and then its texts and pictures.
    turns: list
    #: For Transformers' image processor, and so also for `mm_processor_kwargs`.
    options: dict = field(default_factory=dict)

    @property
    def pictures(self):
        return [part for turn in self.turns for part in turn if isinstance(part, Image.Image)]

    @property
    def messages(self):
        return [{"role": role, "content": [*map(as_part, parts)]} for role, *parts in self.turns]


TINY_CASES = {
    "wide": Case([("user", noise(150, 70), "What is this?")]),
    "tall": Case([("user", "Look: ", noise(41, 200), " and tell")]),
    "enlarged": Case([("user", noise(7, 7))]),
    "unsplit": Case([("user", noise(90, 50), "Hi")], {"do_image_splitting": False}),
    "small": Case([("user", noise(90, 50), "Hi")], {"size": {"longest_edge": 30}}),
    "uneven": Case([("user", noise(101, 67), "Hi")], {"size": {"longest_edge": 75}}),
    "past the row tokens": Case([("user", noise(20, 300))], {"size": {"longest_edge": 224}}),
    "conversation": Case(
        [
            ("system", "Be brief."),
            ("user", noise(60, 30, seed=1), noise(30, 60, seed=2), "Which is it?"),
            ("assistant", "The first."),
            ("user", "And ", noise(99, 20, seed=3), "?"),
        ]
    ),
    "text alone": Case([("user", "Hello")]),
}
SMOLVLM_CASES = {
    "default size": Case([("user", shapes(900, 220), "What colour is the circle?")]),
    "two unsplit": Case(
        [("user", shapes(640, 480), shapes(300, 400, GREEN, GREEN), "Describe the two images.")],
        {"do_image_splitting": False},
    ),
}
#: For these only the tiles are recorded, at SmolVLM's own settings.
PHOTO_SIZES = [(640, 480), (1080, 2340), (333, 333)]

#: The part of each tile's embedding that is recorded.
SAMPLE = np.s_[:, ::15, ::41]


@cache
def recorded():
    return json.loads(RECORDING.read_text())


def fingerprint(values, dtype=np.uint8):
    return hashlib.sha256(np.ascontiguousarray(values, dtype)).hexdigest()[:16]
