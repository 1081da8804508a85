"""Writes a `qwen3_5` checkpoint of the 0.8B model's shape, with random weights, for timing.

    python scripts/benchmark/random_hybrid.py FOLDER

It needs PyTorch and Transformers. The tokenizer is SmolLM2's, filled up with made-up words.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5TextConfig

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


def main(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.save_pretrained(folder)
    saved = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = saved["model"]["vocab"]
    vocabulary |= {f"Ġword{i}": i for i in range(len(vocabulary), SHAPE["vocab_size"])}
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    torch.manual_seed(0)
    config = Qwen3_5TextConfig(**SHAPE, eos_token_id=tokenizer.eos_token_id)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
