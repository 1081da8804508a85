"""Embedding models for tests: the real MiniLM with its recorded vectors, and a tiny one."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

MINILM = "Xenova/all-MiniLM-L6-v2"
RERANKER, EMBEDDER = "cross-encoder/ms-marco-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2"
REFERENCE = json.loads((Path(__file__).parents[1] / "data/reference/embeddings.json").read_text())
LONG_TEXT = " ".join(f"Chapter {number} tells of the river." for number in range(2000))

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "red", "green", "blue", "Red", "nan", "missing"]
#: The tiny model's vector for each word. The last word has none, and so fails the run.
TABLE = np.random.default_rng(0).normal(size=(len(WORDS) - 1, 8)).astype(np.float32)
TABLE[WORDS.index("nan")] = np.nan


def cosine(first, second):
    return np.dot(first, second) / np.linalg.norm(first) / np.linalg.norm(second)


def token_vectors(text):
    return TABLE[[WORDS.index(word) for word in ["[CLS]", *text.split(), "[SEP]"]]]


def unit(vector):
    return vector / np.linalg.norm(vector)


def tiny_encoder(
    folder,
    files=None,
    inputs="int64[batch, length] input_ids, int64[batch, length] attention_mask",
    outputs="float[batch, length, 8] last_hidden_state",
    body="last_hidden_state = Identity(looked_up)",
):
    """A graph that looks each token up in `TABLE`. `files` are further JSON files, by name."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 17]> tiny ({inputs}) => ({outputs})'
        f"{{ looked_up = Gather(table, input_ids)\n{body} }}"
    )
    model.graph.initializer.append(numpy_helper.from_array(TABLE, "table"))
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    config = {"model_type": "bert", "max_position_embeddings": 16}
    usual = {"config.json": config, "tokenizer.json": _tokenizer()}
    for name, content in (usual | (files or {})).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def _tokenizer():
    vocab = {word: index for index, word in enumerate(WORDS)}
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "decoder": None,
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "[UNK]"},
    }
