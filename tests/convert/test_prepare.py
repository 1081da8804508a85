"""What a user is told about a model that cannot be converted."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from despina.convert import SourceSettings, default_model_id, prepare, write_repository
from despina.errors import SetupError
from tests.support.tiny import tiny_checkpoint

NORM = "model.norm.weight"


@pytest.fixture
def model(tmp_path):
    return tiny_checkpoint(tmp_path / "my model")


def refusal(model, **settings):
    with pytest.raises(SetupError) as caught:
        prepare(str(model), SourceSettings(**settings))
    return str(caught.value)


def test_the_default_id_is_the_hub_id_or_the_folders_name(model, monkeypatch):
    assert default_model_id("someone/model") == "someone/model"
    monkeypatch.chdir(model)
    for spelling in (".", f"{model}/", "../my model"):
        assert default_model_id(spelling) == "my model"
        assert prepare(spelling, SourceSettings()).model_id == "my model"


@pytest.mark.parametrize("path", ["./missing", "/no/such/model", "a/b/c", "", "~nobody-here/m"])
def test_a_missing_folder_is_not_looked_for_on_the_hub(path):
    assert "There is no folder" in refusal(path)


@pytest.mark.parametrize(
    ("instead", "words"),
    [
        ("pytorch_model.bin", "only pickled weights"),
        ("adapter_config.json", "--lora-modules"),
        ("model-00001-of-00002.safetensors", "model.safetensors.index.json"),
        ("README.md", "has no weights"),
    ],
)
def test_a_folder_without_a_checkpoint(model, instead, words):
    (model / "model.safetensors").rename(model / instead)
    assert words in refusal(model)


def test_a_file_in_place_of_the_folder(model):
    assert "Give the folder" in refusal(model / "model.safetensors")


@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]
)
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_truncated_file_is_named(model, name, share):
    os.truncate(model / name, int((model / name).stat().st_size * share))
    assert f"{model / name} is damaged or cut short" in refusal(model)


@pytest.mark.parametrize(
    ("name", "cure"),
    [("tokenizer.json", "with --tokenizer"), ("model.safetensors.index.json", "save_pretrained")],
)
def test_a_whole_file_that_lacks_something_is_not_called_damaged(model, name, cure):
    (model / name).write_text('{"version": "1.0"}')
    if "index" in name:
        (model / "model.safetensors").unlink()
    assert cure in refusal(model) and "is damaged" not in refusal(model)


def test_a_clone_without_git_lfs(model):
    (model / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(model)


@pytest.mark.parametrize(
    ("name", "cure"), [("tokenizer.json", "--tokenizer"), ("config.json", "Copy it")]
)
def test_a_missing_file_is_named(model, name, cure):
    (model / name).unlink()
    assert f"has no {name}" in refusal(model)
    assert cure in refusal(model)


def test_a_missing_shard_is_named(tmp_path):
    (tiny_checkpoint(tmp_path, shards=2) / "model-00002-of-00002.safetensors").unlink()
    assert "no file 'model-00002-of-00002.safetensors'" in refusal(tmp_path)


def test_an_index_cannot_name_a_file_outside_its_folder(model, tmp_path):
    outside = (model / "model.safetensors").rename(tmp_path / "outside.safetensors")
    for name in ("../outside.safetensors", str(outside)):
        index = {"weight_map": dict.fromkeys(load_file(outside), name)}
        (model / "model.safetensors.index.json").write_text(json.dumps(index))
        assert "has no file" in refusal(model)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({NORM: None}, f"{NORM} is missing"),
        ({NORM: np.ones(64, np.float32)}, "has the shape [64], but its config calls for [128]"),
        ({NORM: np.ones(128, np.int8)}, "is stored as I8"),
        ({NORM: np.full(128, np.nan, np.float32)}, "holds NaN"),
        ({"model.layers.0.self_attn.sinks": np.ones(4, np.float32)}, "self_attn.sinks"),
    ],
)
def test_weights_that_do_not_fit_the_config(model, change, words):
    weights = load_file(model / "model.safetensors") | change
    save_file({n: w for n, w in weights.items() if w is not None}, model / "model.safetensors")
    assert words in refusal(model)


def test_code_in_a_model_is_never_run(tmp_path):
    remote = {"auto_map": {"AutoModelForCausalLM": "modeling.Model"}}
    model = tiny_checkpoint(tmp_path / "model", "phi3", **remote)
    (model / "modeling.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")

    assert not list(prepare(str(model), SourceSettings()).repository.rglob("modeling.py"))
    (model / "config.json").write_text(json.dumps({"model_type": "custom", **remote}))
    assert "remote code" in refusal(model)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("option", ["revision", "logits_model"])
def test_an_option_that_does_not_apply_is_refused(model, option):
    assert f"--{option.replace('_', '-')}" in refusal(model, **{option: "x"})


def test_a_log_beside_the_weights_causes_no_new_conversion(model):
    first = prepare(str(model), SourceSettings())
    (model / "nohup.out").write_text("Despina is ready")
    assert prepare(str(model), SourceSettings()).folder == first.folder


def test_a_renamed_model_remembers_what_its_adapters_must_be_trained_on(model, tmp_path):
    written = write_repository(str(model), SourceSettings(), tmp_path / "out", "acme/chat")
    assert (written.model_id, written.manifest.source_id) == ("acme/chat", "my model")
