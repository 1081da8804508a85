"""Every family, against the logits that Transformers gave for the same tiny checkpoint."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from despina.convert import SourceSettings, prepare
from tests.support.families import CASES, COLUMNS, POSITIONS, RECORDING, TOKEN_IDS
from tests.support.forward import Forward
from tests.support.tiny import tiny_checkpoint

RECORDED = json.loads(RECORDING.read_text())
TOLERANCE = 2e-4


def exact_model(folder):
    prepared = prepare(str(folder), SourceSettings(quantization="none"))
    return Forward(prepared, kv_cache_dtype="float32", threads=1)


def error_against_recording(folder, name):
    result = exact_model(folder).run(TOKEN_IDS)
    logits = result.logits[POSITIONS][:, COLUMNS] - RECORDED[name]["logits"]
    hidden = result.hidden_states[-1, COLUMNS] - RECORDED[name]["last_hidden_state"]
    return max(np.abs(logits).max(), np.abs(hidden).max())


@pytest.mark.parametrize("name", CASES)
def test_logits_match_transformers_with_either_versions_config(name, tmp_path):
    folder = CASES[name].write(tmp_path)
    assert error_against_recording(folder, name) < TOLERANCE

    (folder / "config.json").write_text(json.dumps(RECORDED[name]["config_as_version_5_saves_it"]))
    assert error_against_recording(folder, name) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "option"), [(name, option) for name in CASES for option in CASES[name].decisive]
)
def test_the_recording_would_catch_an_ignored_option(name, option, tmp_path):
    decisive = {key: value for key, value in CASES[name].decisive.items() if key != option}
    folder = CASES[name]._replace(decisive=decisive).write(tmp_path)
    assert error_against_recording(folder, name) > 5 * TOLERANCE


@pytest.mark.parametrize("name", ["llama3", "smollm2", "phi3", "gemma3", "gpt2"])
def test_quantised_models_stay_close_to_float32(name, tmp_path):
    folder = CASES[name].write(tmp_path)
    exact = exact_model(folder).run(TOKEN_IDS).logits

    # Not KL: a random model with tied embeddings is sure of its answer whatever the error.
    def relative_error(quantization):
        model = Forward(prepare(str(folder), SourceSettings(quantization=quantization)), threads=1)
        return np.linalg.norm(model.run(TOKEN_IDS).logits - exact) / np.linalg.norm(exact)

    assert 0.001 < relative_error("int8") < 0.05 < relative_error("int4") < 0.3


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
def test_a_prompt_in_pieces_gives_the_same_bits(family, quantization, tmp_path):
    folder = tiny_checkpoint(tmp_path, family)
    model = Forward(prepare(str(folder), SourceSettings(quantization=quantization)), threads=1)
    whole = model.run(TOKEN_IDS).logits

    assert model.run(TOKEN_IDS[:20], num_outputs=0).logits.shape == (0, whole.shape[1])
    assert np.array_equal(model.run(TOKEN_IDS[20:47], 20, num_outputs=3).logits, whole[44:47])
    assert np.array_equal(model.run(TOKEN_IDS[47:], 47).logits, whole[47:])


def test_bfloat16_is_read_exactly(tmp_path):
    narrow = tiny_checkpoint(tmp_path / "narrow", dtype=ml_dtypes.bfloat16)
    wide = tiny_checkpoint(tmp_path / "wide")
    weights = load_file(narrow / "model.safetensors")
    save_file({n: w.astype(np.float32) for n, w in weights.items()}, wide / "model.safetensors")
    assert np.array_equal(*(exact_model(folder).run(TOKEN_IDS).logits for folder in (narrow, wide)))


def test_gpt2_saved_without_its_prefix_and_with_mask_buffers(tmp_path):
    file = CASES["gpt2"].write(tmp_path) / "model.safetensors"
    weights = {name.removeprefix("transformer."): w for name, w in load_file(file).items()}
    save_file(weights | {"h.0.attn.bias": np.ones((1, 1, 8, 8), np.float32)}, file)
    assert error_against_recording(tmp_path, "gpt2") < TOLERANCE


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_tied_embeddings_are_stored_once_even_if_saved_twice(quantization, tmp_path):
    def stored_bytes():
        prepared = prepare(str(tmp_path), SourceSettings(quantization=quantization))
        graph = prepared.manifest.graph_path(prepared.folder)
        return graph.with_name("model.onnx.data").stat().st_size

    tiny_checkpoint(tmp_path)
    untied = stored_bytes()
    file = tiny_checkpoint(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    tied = stored_bytes()
    weights = load_file(file)
    table = weights["model.embed_tokens.weight"]
    assert untied - tied >= table.size

    save_file(weights | {"lm_head.weight": table}, file)
    assert stored_bytes() == tied
    save_file(weights | {"lm_head.weight": -table}, file)
    assert stored_bytes() == untied
