"""lm-eval's `local-completions`: a multiple-choice task and a generation task."""

import json
import os
from pathlib import Path

import lm_eval

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Italy": "Rome",
    "Spain": "Madrid",
    "Germany": "Berlin",
    "Russia": "Moscow",
    "Egypt": "Cairo",
    "Greece": "Athens",
}
EXAMPLE = "Question: What is the capital of Norway?\nAnswer: Oslo\n\n"

rows = [
    json.dumps({"country": country, "city": city, "label": label})
    for label, (country, city) in enumerate(CAPITALS.items())
]
Path("capitals.jsonl").write_text("\n".join(rows))

common = {
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "capitals.jsonl"}, "cache_dir": "datasets"},
    "test_split": "test",
    "doc_to_text": EXAMPLE + "Question: What is the capital of {{country}}?\nAnswer:",
}
choosing = common | {
    "task": "choose",
    "output_type": "multiple_choice",
    "doc_to_choice": list(CAPITALS.values()),
    "doc_to_target": "label",
    "metric_list": [{"metric": "acc"}],
}
generating = common | {
    "task": "generate",
    "output_type": "generate_until",
    "doc_to_target": " {{city}}",
    "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8},
    "metric_list": [{"metric": "exact_match"}],
}

results = lm_eval.simple_evaluate(
    model="local-completions",
    model_args={
        "model": os.environ["MODEL"],
        "base_url": os.environ["OPENAI_BASE_URL"] + "/completions",
        "tokenizer": os.environ["TOKENIZER"],
        "tokenizer_backend": "huggingface",
    },
    batch_size=8,
    tasks=[choosing, generating],
    torch_random_seed=None,
)["results"]

scores = results["choose"]["acc,none"], results["generate"]["exact_match,none"]
print(f"multiple choice {scores[0]:.0%}, generation {scores[1]:.0%}")
assert min(scores) >= 7 / 8, "Guessing scores 1/8."
