"""Records a real model's perplexity in Transformers, for scripts/checks/perplexity.py.

Run it from the checkout's root, in an environment of its own that has torch and transformers:

    python -m scripts.references.record_perplexity MODEL
"""

import json
import sys
from pathlib import Path

import torch
import transformers

REFERENCES = Path(__file__).parents[2] / "tests/data/reference"


def main(model_id: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_id)
    ids = torch.tensor([tokenizer((REFERENCES / "prose.txt").read_text("utf-8")).input_ids])
    model = transformers.AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    with torch.no_grad():
        perplexity = model(ids, labels=ids, use_cache=False).loss.exp().item()
    recording = REFERENCES / "perplexity.json"
    recorded = json.loads(recording.read_text())
    recorded[model_id] = {
        "method": f"transformers {transformers.__version__}, float32",
        "num_tokens": ids.shape[1],
        "perplexity": round(perplexity, 4),
    }
    recording.write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
