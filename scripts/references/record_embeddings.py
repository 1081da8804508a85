"""Records sentence-transformers' vectors and scores into tests/data/reference/embeddings.json.

Run it in an environment of its own, which has sentence-transformers and so PyTorch.
"""

import json
import tempfile
from pathlib import Path

import sentence_transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
OUT = Path(__file__).resolve().parents[2] / "tests/data/reference/embeddings.json"

TEXTS = [
    "What is the capital of France?",
    "Paris is the capital and largest city of France.",
    "a",
    "",
    "  Crème brûlée,\tnaïve façade\n",
    "東京は日本の首都です。 Привет, мир! 🙂",
    "def add(a, b):\n    return a + b  # [SEP] is text here",
    "The ferry leaves at dawn, and the harbour is quiet until noon. " * 14,
]
LONG_TEXT = " ".join(f"Chapter {number} tells of the river." for number in range(2000))
TRUNCATIONS = [(512, "right"), (16, "right"), (16, "left")]
POOLINGS = [[mode] for mode in Pooling.POOLING_MODES] + [["mean", "cls"]]
#: A pooling's vector is recorded at every so many places.
STRIDE = 16


def rounded(vector):
    return [round(float(value), 5) for value in vector]


def configs_of(model):
    """The files in which the library describes the model, by name."""
    with tempfile.TemporaryDirectory() as folder:
        model.save(folder, create_model_card=False)
        names = ["modules.json", "1_Pooling/config.json", "config_sentence_transformers.json"]
        return {name: json.loads((Path(folder) / name).read_text()) for name in names}


def variant(model):
    return {"files": configs_of(model), "vector": rounded(model.encode(TEXTS[1])[::STRIDE])}


def ranking():
    model, query, documents = CrossEncoder(RERANKER, device="cpu"), TEXTS[0], TEXTS[4:] + TEXTS[1:3]
    record = {
        "query": query,
        "documents": documents,
        "scores": rounded(model.predict([(query, text) for text in documents])),
        "num_tokens": sum(len(model.tokenizer.encode(query, text)) for text in documents),
        "truncated": {},
    }
    for length, side in TRUNCATIONS:
        model.max_seq_length, model.tokenizer.truncation_side = length, side
        [record["truncated"][f"{length} {side}"]] = rounded(model.predict([(query, LONG_TEXT)]))
    return record


def main():
    model = SentenceTransformer(MODEL, device="cpu")
    cases = [
        {"text": text, "ids": model.tokenizer.encode(text), "vector": rounded(model.encode(text))}
        for text in TEXTS
    ]
    variants = {
        "+".join(modes): variant(
            SentenceTransformer(modules=[model[0], Pooling(384, modes)], device="cpu")
        )
        for modes in POOLINGS
    }
    prompted = {"prompts": {"query": "Question: "}, "default_prompt_name": "query"}
    variants["prompted"] = variant(SentenceTransformer(MODEL, device="cpu", **prompted))
    truncated = {}
    for length, side in TRUNCATIONS:
        model.max_seq_length, model.tokenizer.truncation_side = length, side
        truncated[f"{length} {side}"] = rounded(model.encode(LONG_TEXT))
    record = {
        "library": f"sentence-transformers {sentence_transformers.__version__}",
        "cases": cases,
        "truncated": truncated,
        "variants": variants,
        "ranking": ranking(),
    }
    OUT.write_text(json.dumps(record, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
