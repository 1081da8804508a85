"""Has PEFT write tiny random LoRA adapters, and records the logits that it gives with them.

Run it from the checkout's root, in an environment of its own that has torch, transformers and peft:

    python -m scripts.references.record_adapters
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import peft
import torch
import transformers

from tests.support.tiny import tiny_checkpoint

FOLDER = Path("tests/data/adapters")
TOKEN_IDS = list(range(10, 230, 11))
NUM_COLUMNS = 8
ADAPTERS: dict[str, tuple[str, dict[str, Any]]] = {
    "everywhere": ("llama", {"r": 2, "lora_alpha": 1, "target_modules": "all-linear"}),
    "patterned": (
        "llama",
        {
            "r": 2,
            "lora_alpha": 1,
            "target_modules": ["q_proj", "v_proj"],
            "use_rslora": True,
            "rank_pattern": {"v_proj": 3},
            "alpha_pattern": {"layers.1.self_attn.q_proj": 3},
        },
    ),
    "gpt2": ("gpt2", {"r": 2, "target_modules": ["c_attn"], "fan_in_fan_out": True}),
}


def record(name: str, family: str, options: dict[str, Any]) -> Any:
    torch.manual_seed(0)
    with TemporaryDirectory() as scratch:
        base = transformers.AutoModelForCausalLM.from_pretrained(
            tiny_checkpoint(Path(scratch), family), dtype=torch.float32
        )
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
        model = peft.get_peft_model(base, config).eval()
        model.peft_config["default"].base_model_name_or_path = f"despina/tiny-{family}"
        model.save_pretrained(str(FOLDER / name), save_embedding_layers=False)
        (FOLDER / name / "README.md").unlink()
        with torch.no_grad():
            logits = model(torch.tensor([TOKEN_IDS])).logits[0, :, :NUM_COLUMNS]
    return logits.double().round(decimals=5).tolist()


def main() -> None:
    recording = {"method": f"peft {peft.__version__}, float32", "token_ids": TOKEN_IDS}
    recording |= {name: record(name, *case) for name, case in ADAPTERS.items()}
    (FOLDER / "logits.json").write_text(json.dumps(recording) + "\n")


if __name__ == "__main__":
    main()
