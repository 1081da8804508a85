"""Records what Transformers generates under beams and other options, for the tests to match.

Run it in an environment of its own that has torch and transformers.
"""

import json
from pathlib import Path

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUT = Path(__file__).parents[2] / "tests/data/reference/generation-options.json"
QUESTION = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
GREETING = "<|im_start|>user\nSay hello.<|im_end|>\n<|im_start|>assistant\n"

# Despina accepts each of these options under the same name.
CASES = [
    ("The old lighthouse", {"max_new_tokens": 10, "num_beams": 3, "num_return_sequences": 3}),
    (QUESTION, {"max_new_tokens": 16, "num_beams": 3, "num_return_sequences": 2}),
    (GREETING, {"max_new_tokens": 16, "num_beams": 3, "length_penalty": 0.0}),
    (GREETING, {"max_new_tokens": 16, "num_beams": 3, "length_penalty": 2.0}),
    ("one two one two", {"max_new_tokens": 8, "num_beams": 2, "no_repeat_ngram_size": 2}),
    ("Monday, Tuesday,", {"max_new_tokens": 12, "no_repeat_ngram_size": 1}),
    ("one two one two one", {"max_new_tokens": 12, "no_repeat_ngram_size": 3}),
    ("one two one two one", {"max_new_tokens": 12, "repetition_penalty": 1.8}),
    (QUESTION, {"max_new_tokens": 14, "min_new_tokens": 12}),
]


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    cases = []
    for prompt, options in CASES:
        inputs = tokenizer(prompt, return_tensors="pt")
        rows = model.generate(**inputs, do_sample=False, **options)[:, inputs.input_ids.shape[1] :]
        eos = tokenizer.eos_token_id
        choices = [row[: row.index(eos) + 1] if eos in row else row for row in rows.tolist()]
        cases.append({"prompt": prompt, "options": options, "output_ids": choices})

    with torch.no_grad():
        last = model(**tokenizer(QUESTION, return_tensors="pt"), output_hidden_states=True)
    state = {
        "prompt": QUESTION,
        "logits": [round(each, 4) for each in last.logits[0, -1, :32].tolist()],
        "hidden_state": [round(each, 4) for each in last.hidden_states[-1][0, -1, :32].tolist()],
    }
    method = f"transformers {transformers.__version__}, float32"
    record = {"model": MODEL, "method": method, "cases": cases, "first_step": state}
    OUT.write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    main()
