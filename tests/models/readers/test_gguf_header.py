"""What a user is told about a GGUF file that cannot be served, and its tokenizer."""

import json
import os
import random
import struct
import tracemalloc

import numpy as np
import pytest
from gguf import TokenType

from despina.convert import SourceSettings, prepare
from despina.errors import SetupError
from despina.machine import cache_dir
from despina.models.readers.gguf.file import GgufFile
from despina.models.readers.gguf.tokenizer import GgufVocabulary
from despina.serving.defaults import describe_sampling, sampling_defaults
from despina.settings import DecoderSettings
from despina.text.template import _stored_sources
from despina.text.tokenizer import Tokenizer
from tests.support.gguf_files import converted, rewrite
from tests.support.tiny import tiny_checkpoint
from tests.support.tiny_tokenizer import CHATML, EOS_ID, sentencepiece_tokenizer, spell

TEXTS = ["the word that  12345 of it's", " and\n\n <|im_end|> é 日本", "<|im_start|>user\nwhen"]


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("DESPINA_CACHE_DIR", str(tmp_path / "cache"))
    return converted(tmp_path, "llama2-linear")


def edited(model, keys=None, tensors=None):
    return rewrite(model, model.with_name("edited.gguf"), keys, tensors=tensors)


def refusal(path, **settings):
    """One message that names the file, in little memory, with no file left in the cache."""
    tracemalloc.start()
    try:
        with pytest.raises(SetupError) as caught:
            prepare(str(path), SourceSettings(**settings))
        assert tracemalloc.get_traced_memory()[1] < 64 * 2**20
    finally:
        tracemalloc.stop()
    assert str(path) in str(caught.value)
    assert {each.name for each in cache_dir().rglob("*") if each.is_file()} <= {"lock"}
    return str(caught.value)


def tokenizer_of(path, **settings):
    return Tokenizer.load(prepare(str(path), SourceSettings(**settings)).folder)


@pytest.mark.parametrize("length", [0, 3, 20, 2000, 100_000, -1])
def test_a_truncated_file(model, length):
    os.truncate(model, length % model.stat().st_size)
    assert "is damaged or cut short" in refusal(model)


def test_a_clone_without_git_lfs(model):
    model.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(model)


@pytest.mark.parametrize(
    ("after", "skipped", "layout", "value", "words"),
    [
        (b"GGUF", 0, ">I", 3, "little-endian"),
        (b"GGUF", 4, "<Q", 2**40, "more than 65,536 tensors"),
        (b"general.architecture", 4, "<Q", 2**40, "header runs past"),
        (b"tokenizer.ggml.token_type", 8, "<Q", 2**50, "more than 4,194,304 values"),
        (b"token_embd.weight", 0, "<I", 2**30, "impossible shape"),
        (b"token_embd.weight", 12, "<Q", 2**40, "overlaps another"),
        (b"token_embd.weight", 20, "<I", 139, "has the type 139"),
        (b"token_embd.weight", 24, "<Q", 2**60, "bytes of"),
    ],
)
def test_a_header_that_claims_too_much(model, after, skipped, layout, value, words):
    data = bytearray(model.read_bytes())
    struct.pack_into(layout, data, data.index(after) + len(after) + skipped, value)
    model.write_bytes(data)
    assert words in refusal(model)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"general.architecture": "mamba"}, "unsupported architecture 'mamba'"),
        ({"general.type": "adapter"}, "not a model, but its 'adapter'"),
        ({"llama.pooling_type": 4}, "lacks the head that gives its scores"),
        ({"llama.attention.causal": False}, "is_causal"),
        ({"llama.block_count": 2**30}, "it has 1073741824 layers"),
        ({"llama.block_count": 3}, "layers.2.input_layernorm.weight is missing"),
        ({"llama.block_count": None}, "has no 'block_count'. Give another GGUF file"),
        ({"llama.attention.head_count": "many"}, "impossible value"),
        ({"llama.attention.key_length": 2**30, "llama.rope.dimension_count": None}, "head_dim"),
        ({"llama.rope.scaling.type": "other"}, "rope_type"),
        ({"tokenizer.ggml.merges": ["no such"]}, "tokenizer that does not load"),
        ({"prism.hadamard.version": 1}, "has no 'prism.hadamard.transform'"),
        ({"split.count": 3}, "part of a model in 3 files"),
    ],
)
def test_keys_that_cannot_be_served(model, keys, words):
    message = refusal(edited(model, keys))
    assert words in message and "is damaged" not in message


@pytest.mark.parametrize("key", ["merges", "tokens", "model"])
def test_a_file_that_lacks_part_of_its_tokenizer_is_cured_by_another(model, key, tmp_path):
    keys = dict.fromkeys([key, "token_type"] if key == "tokens" else [key])
    path = edited(model, {f"tokenizer.ggml.{name}": None for name in keys})
    assert "with --tokenizer" in refusal(path) and "is damaged" not in refusal(path)
    original = tiny_checkpoint(tmp_path / "a")
    cured = tokenizer_of(path, tokenizer=str(original))
    assert cured.encode(TEXTS[0]) == tokenizer_of(original).encode(TEXTS[0])


def test_tensors_that_cannot_be_served(model):
    assert "holds NaN" in refusal(
        edited(model, tensors={"output_norm.weight": np.full(128, np.nan, "f")})
    )
    assert "attn_sinks" in refusal(
        edited(model, tensors={"blk.1.attn_sinks.weight": np.ones(4, "f")})
    )


def test_a_damaged_header_converts_or_is_refused_and_never_crashes(model):
    data, rng = model.read_bytes(), random.Random(0)
    end = min(tensor.offset for tensor in GgufFile.read([model]).tensors.values())
    vocabulary = range(data.index(b"tokenizer.ggml.tokens") + 40, data.index(b"tokenizer.ggml.bos"))
    for at in rng.sample([at for at in range(end) if at not in vocabulary], 60):
        model.write_bytes(data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :])
        try:
            prepare(str(model), SourceSettings())
        except SetupError as error:
            assert str(model) in str(error)


def test_the_tokenizer_template_and_defaults_come_from_the_file(model, tmp_path):
    keys = {"general.sampling.temp": 0.6, "tokenizer.chat_template.tool_use": "tools"}
    prepared = prepare(str(edited(model, keys)), SourceSettings())
    ours, original = Tokenizer.load(prepared.folder), tokenizer_of(tiny_checkpoint(tmp_path / "a"))
    assert list(map(ours.encode, TEXTS)) == list(map(original.encode, TEXTS))
    assert ours.special_tokens == original.special_tokens
    assert _stored_sources(prepared.folder) == {"default": CHATML, "tool_use": "tools"}
    manifest = prepared.manifest
    assert (manifest.model_type, manifest.eos_token_ids) == ("llama", [0, EOS_ID])
    sampling = describe_sampling(sampling_defaults(manifest, DecoderSettings()))
    assert sampling == "sampled at temperature 0.6, with top_k 40, top_p 0.95, min_p 0.05"


def test_a_templates_markers_are_special_though_the_file_calls_them_ordinary(model):
    types = GgufFile.read([model]).keys["tokenizer.ggml.token_type"]
    ordinary = [int(TokenType.NORMAL)] * len(types)
    keys = {"tokenizer.ggml.token_type": ordinary, "tokenizer.ggml.eos_token_id": 0}
    prepared = prepare(str(edited(model, keys)), SourceSettings())
    ours, original = Tokenizer.load(prepared.folder), tokenizer_of(model)
    assert list(map(ours.encode, TEXTS)) == list(map(original.encode, TEXTS))
    assert prepared.manifest.eos_token_ids == [0, EOS_ID]


def test_sentencepieces_merges_are_found_from_its_scores(model, tmp_path):
    tokens = list(sentencepiece_tokenizer()["model"]["vocab"])
    types = [TokenType.CONTROL] * 3 + [TokenType.BYTE] * 256
    keys = {"model": "llama", "pre": "default", "merges": None, "add_bos_token": None}
    keys |= {"tokens": tokens, "scores": [-float(index) for index in range(len(tokens))]}
    keys["token_type"] = list(map(int, types + [TokenType.NORMAL] * (len(tokens) - len(types))))
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    embeddings = dict.fromkeys(
        ("token_embd.weight", "output.weight"), np.ones((len(tokens), 128), "f")
    )
    ours = tokenizer_of(edited(model, keys, embeddings))
    original = tokenizer_of(tiny_checkpoint(tmp_path / "a", sentencepiece=True))
    assert list(map(ours.encode, TEXTS)) == list(map(original.encode, TEXTS))
    assert ours.decode(ours.encode(TEXTS[0])) == TEXTS[0]


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", ["We", "'", "LL", " see", " 12345", " camelCase", "./", "\n"]),
        ("smollm", ["We", "'", "LL", " see", " ", *"12345", " camelCase", "./", "\n"]),
        ("llama-bpe", ["We", "'LL", " see", " ", "123", "45", " camelCase", "./\n"]),
        ("qwen2", ["We", "'LL", " see", " ", *"12345", " camelCase", "./\n"]),
        ("deepseek-v3", ["We", "'LL", " see", " ", "123", "45", " camelCase", "./\n"]),
        ("tekken", ["We", "'LL", " see", " ", *"12345", " camel", "Case", "./\n"]),
        ("gpt-4o", ["We'LL", " see", " ", "123", "45", " camel", "Case", "./\n"]),
    ],
)
def test_a_pre_tokenizer_is_known_by_its_name(model, pre, words):
    """The vocabulary has every stretch of the text, so each word becomes one token."""
    text = spell("".join(words).encode())
    spans = [text[a : a + n] for n in range(2, len(text)) for a in range(len(text) - n + 1)]
    tokens = list(dict.fromkeys([*(spell(bytes([byte])) for byte in range(256)), *spans]))
    merges = [f"{token[:at]} {token[at:]}" for token in tokens for at in range(1, len(token))]
    keys = {"model": "gpt2", "pre": pre, "tokens": tokens, "merges": merges}
    file = GgufFile(model, {f"tokenizer.ggml.{key}": value for key, value in keys.items()}, {})
    (model.parent / "tokenizer.json").write_text(json.dumps(GgufVocabulary(file).tokenizer()))
    tokenizer = Tokenizer.load(model.parent)
    assert [tokenizer.decode([each]) for each in tokenizer.encode("".join(words))] == words


@pytest.mark.parametrize("pre", ["deepseek-llm", "default", None])
def test_an_unknown_pre_tokenizer_is_refused_and_another_tokenizer_cures_it(model, pre, tmp_path):
    path, original = edited(model, {"tokenizer.ggml.pre": pre}), tiny_checkpoint(tmp_path / "a")
    assert "pre-tokenizer" in refusal(path)
    assert "with --tokenizer" in refusal(path)
    cured = tokenizer_of(path, tokenizer=str(original))
    assert cured.encode(TEXTS[0]) == tokenizer_of(original).encode(TEXTS[0])
