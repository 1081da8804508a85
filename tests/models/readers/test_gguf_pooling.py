"""Embedding models and rerankers from llama.cpp's converter, against sentence-transformers."""

import base64
import json
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from huggingface_hub import hf_hub_download

from despina.convert import SourceSettings, prepare
from despina.errors import SetupError
from despina.models.readers.gguf.file import GgufFile
from despina.models.readers.gguf.tokenizer import GgufVocabulary
from despina.text.tokenizer import Tokenizer
from tests.convert.embedding.test_converter import Converted
from tests.models.readers.test_ollama import blob
from tests.support.encoder_cases import STRIDE, recording, write_case
from tests.support.encoders import MINILM, cosine
from tests.support.gguf_files import converted, rewrite

TEXTS = ["Héllo, unaffable WORLD [SEP] 12345", "  日本 camelCase\n(it's) "]


def with_tokenizer(path, name, **options):
    """The tiny checkpoints frame a text in a way that no real model of their family does."""
    return Converted(path, tokenizer=str(write_case(path.parent / "original", name)), **options)


def assert_recorded(model, name):
    answers = model.answers()[:, :: STRIDE if model.task == "embed" else 1]
    assert model.task == ("score" if "reranker" in name else "embed")
    assert answers == pytest.approx(np.array(recording(name)["answers"]), abs=1e-4)


@pytest.mark.parametrize(
    "name", ["bert", "nomic_bert", "embeddinggemma", "qwen3", "xlm-roberta-reranker"]
)
def test_answers_match_sentence_transformers(name, tmp_path):
    source = converted(tmp_path, f"pooling-{name}")
    assert_recorded(exact := with_tokenizer(source, name), name)

    # llama-quantize leaves these in floats, and drops a first axis of length one.
    tensors = gguf.GGUFReader(source).tensors
    flat = {each.name: each.data.ravel() for each in tensors if each.data.shape[0] == 1}
    path = rewrite(source, tmp_path / "q8.gguf", type_of=lambda _: Type.Q8_0, tensors=flat)
    rounded = with_tokenizer(path, name, quantization="auto").answers()
    if exact.task == "embed":
        assert min(map(cosine, rounded, exact.answers())) > 0.995
    else:
        assert rounded == pytest.approx(exact.answers(), abs=0.03)


def test_a_qwen3_reranker_gets_the_prompt_that_its_file_has(tmp_path):
    source = converted(tmp_path, "pooling-qwen3-reranker")
    key = "tokenizer.chat_template.rerank"
    assert "<Query>: {query}\n<Document>: {document}" in GgufFile.read([source]).keys[key]
    own = "<|im_start|>system\nJudge.<|im_end|>\n<|im_start|>user\nQ: {query}\nD: {document}"
    path = rewrite(source, tmp_path / "a.gguf", {key: f"{own}<|im_end|>\n<|im_start|>assistant\n"})
    assert_recorded(Converted(path), "qwen3-reranker")


def test_ollamas_embeddinggemma(tmp_path):
    renamed = {"^dense_2": "dense.0", "^dense_3": "dense.1", "^output_norm": "norm"}
    path = blob(tmp_path, "pooling-embeddinggemma", renamed=renamed, architecture="gemma3")
    assert_recorded(with_tokenizer(path, "embeddinggemma"), "embeddinggemma")


def test_a_bert_reranker_is_refused_since_the_converter_drops_its_pooler(tmp_path):
    with pytest.raises(SetupError, match=r"lacks part of its classifier.* safetensors checkpoint"):
        Converted(converted(tmp_path, "pooling-bert-reranker"))


def test_berts_word_pieces_are_those_of_its_checkpoint(tmp_path):
    folder = tmp_path / "original"
    folder.mkdir()
    spec = json.loads(Path(hf_hub_download(MINILM, "tokenizer.json")).read_bytes())
    spec |= {"padding": None, "truncation": None}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    # As the converter marks them.
    tokens = [
        each[2:] if each.startswith("##") else each if each.isupper() else f"▁{each}"
        for each in spec["model"]["vocab"]
    ]
    keys = {"model": "bert", "tokens": tokens, "token_type": None, "merges": None}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    table = {"token_embd.weight": np.ones((len(tokens), 64), "f")}
    path = rewrite(converted(tmp_path, "pooling-bert"), tmp_path / "a.gguf", keys, tensors=table)
    ours = Tokenizer.load(prepare(str(path), SourceSettings()).encoder_folder)
    original = Tokenizer.load(folder)
    assert list(map(ours.encode, TEXTS)) == list(map(original.encode, TEXTS))


@pytest.mark.parametrize(("token", "lowers"), [("▁The", False), ("▁the", True)])
def test_an_older_berts_vocabulary_tells_whether_it_knows_capitals(token, lowers, tmp_path):
    keys = {"tokenizer.ggml.model": "bert", "tokenizer.ggml.tokens": ["[CLS]", token]}
    files = GgufVocabulary(GgufFile(tmp_path, keys, {})).files()
    assert files["tokenizer_config.json"]["do_lower_case"] is lowers


@pytest.mark.parametrize("in_base64", [False, True])
def test_xlm_rs_pieces_are_chosen_by_their_scores(in_base64, tmp_path):
    table = (1024).to_bytes(4, "little") + bytes(1024) + b"\0"  # It changes no letter.
    pieces = {"<s>": 0, "<pad>": 0, "</s>": 0, "<unk>": 0, "▁": -3, "▁a": -1, "b": -1, "▁ab": -5}
    keys = {"model": "t5", "tokens": [*pieces], "scores": [*map(float, pieces.values())]}
    keys["precompiled_charsmap"] = [*(base64.b64encode(table).decode() if in_base64 else table)]
    file = GgufFile(tmp_path, {f"tokenizer.ggml.{key}": value for key, value in keys.items()}, {})
    (tmp_path / "tokenizer.json").write_text(json.dumps(GgufVocabulary(file).tokenizer()))
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.encode("ab  z ") == [0, 5, 6, 4, 3, 2]
    assert tokenizer.encode_pair("a", "ab")[0] == [0, 5, 2, 2, 5, 6, 2]
