"""Writes a `qwen3_5` checkpoint of the 0.8B model's shape, with random weights, for timing.

    python scripts/benchmark/random_hybrid.py FOLDER

It needs PyTorch and Transformers. The tokenizer is SmolLM2's, filled up with made-up words.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer, Qwen3_5Config

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
TOWER_SHAPE = {
    "depth": 12,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_heads": 12,
    "out_hidden_size": 1024,
}
PREPROCESSOR = {
    "size": {"shortest_edge": 2**16, "longest_edge": 2**24},
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
#: By the id that its config gives them.
MEDIA_TOKENS = {
    248053: "<|vision_start|>",
    248054: "<|vision_end|>",
    248056: "<|image_pad|>",
    248057: "<|video_pad|>",
}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}"
    "{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def main(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER, chat_template=TEMPLATE)
    # Without this, Transformers reopens it as Qwen's, and llama.cpp's converter does not know it.
    tokenizer.init_kwargs["auto_map"] = {"AutoTokenizer": ["GPT2Tokenizer", None]}
    tokenizer.save_pretrained(folder)
    saved = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, added = saved["model"]["vocab"], saved["added_tokens"]
    spare_ids = range(len(vocabulary), SHAPE["vocab_size"])
    vocabulary |= {MEDIA_TOKENS.get(i, f"Ġword{i}"): i for i in spare_ids}
    added += [added[0] | {"id": i, "content": text} for i, text in MEDIA_TOKENS.items()]
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
    torch.manual_seed(0)
    text = SHAPE | {"eos_token_id": tokenizer.eos_token_id}
    config = Qwen3_5Config(text_config=text, vision_config=TOWER_SHAPE, tie_word_embeddings=True)
    AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
