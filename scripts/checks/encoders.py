"""Holds real embedding models, rerankers and classifiers to the answers of Transformers.

    python -m scripts.checks.encoders PYTHON [MODEL ...]

PYTHON is an interpreter that has sentence-transformers. Unquantised, every number must be within
0.0001 of its answer. At 8 bits, the cosine must be above 0.999: of each vector, or of all of a
reranker's or classifier's logits together.
"""

import argparse
import json
import subprocess
import sys

import numpy as np

from despina.convert import SourceSettings, prepare
from despina.embedding.host import EncoderHost
from despina.formats.tasks import Task
from despina.settings import DecoderSettings
from scripts.benchmark.embedding import passages

MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "ibm-granite/granite-embedding-small-english-r2",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
]
QUERY = "How much memory does the cache take?"
TEXTS = [
    "a",
    "What a wonderful film!",
    "The soup was cold, and the waiter was rude.",
    "  Crème brûlée,\tnaïve façade\n",
    "東京は日本の首都です。 Привет, мир! 🙂",
    "def add(a, b):\n    return a + b  # [SEP] is text here",
    *passages(18),
    "The ferry leaves at dawn, and the harbour is quiet until noon. " * 45,
]

_REFERENCE = """
import json, sys, torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForSequenceClassification as Classifier, AutoTokenizer

query, texts, jobs = json.load(sys.stdin)
floats = {"dtype": torch.float32}
for name, task, normalize in jobs:
    if task == "embed":
        model = SentenceTransformer(name, model_kwargs=floats)
        # Despina normalises a model that has no modules.json to say otherwise.
        found = model.encode(texts, batch_size=1, normalize_embeddings=normalize)
    elif task == "score":
        model = CrossEncoder(name, model_kwargs=floats, activation_fn=torch.nn.Identity())
        found = model.predict([(query, text) for text in texts], batch_size=1)[:, None]
    else:
        model = Classifier.from_pretrained(name, **floats)
        tokenize = AutoTokenizer.from_pretrained(name)
        rows = [tokenize(text, truncation=True, return_tensors="pt") for text in texts]
        found = torch.cat([model(row.input_ids).logits.detach() for row in rows])
    print(json.dumps(found.tolist()))
"""


def answers(model: str, quantization: str) -> tuple[Task, np.ndarray]:
    prepared = prepare(model, SourceSettings(quantization=quantization))
    task, column = prepared.manifest.task, np.array([[text.encode()] for text in TEXTS], object)
    feeds = {"text_input": column, "truncate_prompt_tokens": np.full(column.shape, -1)}
    if task is Task.SCORE:
        feeds |= {"text_input": np.full(column.shape, QUERY.encode(), object), "text_pair": column}
    encoder = EncoderHost(prepared.encoder_folder, DecoderSettings())
    return task, encoder.submit(feeds).result()["embedding" if task is Task.EMBED else "logits"]


def least_cosine(found: np.ndarray, expected: np.ndarray) -> float:
    lengths = np.linalg.norm(found, axis=-1) * np.linalg.norm(expected, axis=-1)
    return float(((found * expected).sum(axis=-1) / lengths).min())


def has_unit_length(vectors: np.ndarray) -> bool:
    return bool(np.allclose(np.linalg.norm(vectors, axis=-1), 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("models", nargs="*", default=MODELS)
    options = parser.parse_args()
    exact = {model: answers(model, "none") for model in options.models}
    models = [(name, task, has_unit_length(found)) for name, (task, found) in exact.items()]
    jobs = json.dumps([QUERY, TEXTS, models])
    lines = subprocess.check_output([options.python, "-c", _REFERENCE], input=jobs, text=True)
    print("| model | float32: largest difference | int8: least cosine | int8: largest difference |")
    print("| --- | --- | --- | --- |")
    failed = []
    for (model, (task, found)), line in zip(exact.items(), lines.splitlines(), strict=True):
        expected, (_, rounded) = np.array(json.loads(line)), answers(model, "int8")
        shape = expected.shape if task is Task.EMBED else -1
        cosine = least_cosine(rounded.reshape(shape), expected.reshape(shape))
        error, rounded_error = (np.abs(each - expected).max() for each in (found, rounded))
        print(f"| `{model}` | {error:.6f} | {cosine:.5f} | {rounded_error:.3f} |", flush=True)
        failed += [model] * (not (error <= 1e-4 and cosine > 0.999))
    sys.exit(f"Too far from Transformers: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
