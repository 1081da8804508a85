"""Records what sentence-transformers and Transformers make of tiny models that do not generate.

Run it from the checkout's root, in an environment of its own that has sentence-transformers:

    python -m scripts.references.record_encoders [CASE ...]
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import sentence_transformers
import torch
import transformers

from scripts.references.record_family_logits import rounded, saved_shapes
from tests.support.encoder_cases import CASES, QUERY, RECORDING, STRIDE, TEXTS, write_case


def record(name: str, folder: Path) -> dict[str, Any]:
    case = CASES[name]
    config = transformers.AutoConfig.from_pretrained(write_case(folder, name, {}))
    shapes = saved_shapes(getattr(transformers, case.architecture)(config), is_original=True)
    path = str(write_case(folder, name, shapes))
    tokenizer = {"model_input_names": ["input_ids", "attention_mask"]}
    if config.model_type == "bert":
        tokenizer["model_input_names"].append("token_type_ids")
    if case.reader is None:
        classify = transformers.pipeline("text-classification", path, top_k=None)
        labels = list(config.id2label.values())
        by_label = [{each["label"]: each["score"] for each in row} for row in classify(TEXTS)]
        answers = torch.tensor([[row[label] for label in labels] for row in by_label])
    elif case.reader == "CrossEncoder":
        model = sentence_transformers.CrossEncoder(path, processor_kwargs=tokenizer)
        answers = torch.tensor(model.predict([(QUERY, text) for text in TEXTS], batch_size=1))[
            :, None
        ]
    else:
        model = sentence_transformers.SentenceTransformer(path, processor_kwargs=tokenizer)
        answers = torch.tensor(model.encode(TEXTS, batch_size=1))[:, ::STRIDE]
    return {"shapes": shapes, "answers": rounded(answers)}


def main() -> None:
    transformers.logging.disable_progress_bar()
    cases = json.loads(RECORDING.read_text())["cases"]
    for name in sys.argv[1:] or CASES:
        with TemporaryDirectory() as folder:
            cases[name] = record(name, Path(folder))
    method = ", ".join(
        f"{m.__name__} {m.__version__}" for m in (sentence_transformers, transformers)
    )
    RECORDING.write_text(
        json.dumps({"method": method, "cases": cases}, separators=(",", ":")) + "\n"
    )


if __name__ == "__main__":
    main()
