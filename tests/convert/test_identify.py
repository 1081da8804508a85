"""Whatever a config or a header can tell is told before any weights are downloaded."""

import json

import numpy as np
import pytest

from despina.convert import SourceSettings, prepare
from despina.convert.identify import identify
from despina.errors import SetupError
from despina.sources import remote
from despina.sources.locate import open_source
from tests.models.readers.test_gguf import logits
from tests.support.gguf_files import converted, rewrite
from tests.support.hub import MODEL

USUAL = SourceSettings()
BERT = {"model_type": "bert", "vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 1}
BERT |= {"num_attention_heads": 2, "intermediate_size": 64}
WHISPER = {"model_type": "whisper"}
T5 = {"model_type": "t5", "is_encoder_decoder": True}
T5 |= {"architectures": ["T5ForConditionalGeneration"]}


def publish(hub, config, weights="model.safetensors"):
    hub.files = {"config.json": json.dumps(config).encode(), weights: b"never read"}


@pytest.mark.parametrize(
    ("config", "task"),
    [
        ({"model_type": "llama"}, "generate"),
        (BERT, "embed"),
        (BERT | {"architectures": ["BertForSequenceClassification"], "num_labels": 1}, "score"),
        (BERT | {"architectures": ["BertForSequenceClassification"], "num_labels": 3}, "classify"),
    ],
)
def test_the_task_and_the_context_need_only_the_config(hub, config, task):
    sizes = json.loads(hub.files["config.json"]) if task == "generate" else {}
    publish(hub, sizes | config | {"max_position_embeddings": 77})
    with identify(open_source(MODEL, USUAL), USUAL) as identity:
        assert (identity.task, identity.weights[1].context_length) == (task, 77)
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize(
    ("config", "weights", "problem"),
    [
        (WHISPER | {"max_source_positions": 750}, "model.safetensors", "max_source_positions"),
        (WHISPER | {"d_model": 100}, "model.safetensors", "heads must divide d_model"),
        (
            WHISPER | {"architectures": ["WhisperForAudioClassification"]},
            "model.safetensors",
            "not transcribe",
        ),
        (T5, "model.safetensors", "unsupported architecture 't5'.* whisper"),
        (T5, "onnx/decoder_model_merged.onnx", "an encoder and a decoder"),
        (BERT | {"architectures": ["BertForTokenClassification"]}, "model.safetensors", "head"),
        (BERT | {"quantization_config": {"quant_method": "hqq"}}, "model.safetensors", "hqq"),
    ],
)
def test_a_refusal_neither_announces_nor_makes_a_download(hub, caplog, config, weights, problem):
    caplog.set_level("INFO", "despina")
    publish(hub, config, weights)
    with pytest.raises(SetupError, match=problem):
        prepare(MODEL, USUAL)
    assert hub.downloads == ["config.json"]
    assert "Downloading" not in caplog.text


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"general.architecture": "mamba"}, "unsupported architecture 'mamba'"),
        ({"general.type": "adapter"}, "is not a model"),
        ({"tokenizer.ggml.model": "rwkv"}, "--tokenizer"),
    ],
)
def test_a_gguf_file_is_refused_by_its_header(hub, tmp_path, monkeypatch, keys, problem):
    monkeypatch.setattr(remote, "RANGE_BYTES", 2**12)
    body = rewrite(converted(tmp_path), tmp_path / "other.gguf", keys).read_bytes()
    hub.files = {"tiny.gguf": body}
    with pytest.raises(SetupError, match=problem):
        prepare(MODEL, USUAL)
    assert hub.downloads == [] and 0 < hub.ranged_bytes < len(body) / 20


def test_a_gated_files_header_asks_for_a_token_and_then_uses_it(hub, tmp_path):
    hub.files, hub.token = {"tiny.gguf": converted(tmp_path).read_bytes()}, "open-sesame"
    with pytest.raises(SetupError, match=r"is gated.*--hf-token"):
        prepare(MODEL, USUAL)
    prepare(MODEL, SourceSettings(hf_token=hub.token))
    assert hub.ranged_bytes


def test_a_file_that_is_cut_short_on_the_hub_is_not_downloaded(hub, tmp_path):
    hub.files = {"tiny.gguf": converted(tmp_path).read_bytes()[:-1000]}
    with pytest.raises(SetupError, match=r"tiny\.gguf is damaged on the hub"):
        prepare(MODEL, USUAL)
    assert hub.downloads == []


@pytest.mark.parametrize("gives_ranges", [True, False])
def test_a_header_read_from_afar_gives_the_same_model(hub, tmp_path, monkeypatch, gives_ranges):
    """Llama 3's rope is in a tensor, which is read along with the header."""
    monkeypatch.setattr(remote, "RANGE_BYTES", 2**12)
    path = converted(tmp_path, "llama3")
    hub.files, hub.gives_ranges = {"tiny.gguf": path.read_bytes()}, gives_ranges
    assert np.array_equal(logits(MODEL), logits(path))
