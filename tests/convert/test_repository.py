import json
import shutil

import pytest

from despina.convert import SourceSettings, default_model_id, link_model, prepare, write_repository
from despina.convert.templates import read_config, stored_parameters
from despina.errors import SetupError
from despina.settings import DecoderSettings
from tests.support.forward import Forward
from tests.support.tiny import tiny_checkpoint

AUTO = SourceSettings()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def settings_of(prepared):
    return DecoderSettings(**stored_parameters(prepared.folder))


def test_a_written_repository_stands_alone(tiny_model, out, tmp_path, monkeypatch):
    monkeypatch.setenv("DESPINA_CACHE_DIR", str(tmp_path / "cache"))
    expected = Forward(prepare(str(tiny_model), AUTO), threads=1).greedy([50], 8)
    write_repository(str(tiny_model), AUTO, out, "team/chat")
    shutil.rmtree(tmp_path / "cache")
    moved = out.rename(tmp_path / "moved")

    assert sorted(path.name for path in moved.iterdir()) == ["team_chat", "team_chat_logits"]
    for model in (moved, moved / "team_chat"):
        assert default_model_id(str(model)) == "team/chat"
        assert Forward(prepare(str(model), AUTO), threads=1).greedy([50], 8) == expected


def test_a_decoder_is_one_decoupled_instance_and_its_settings_survive_any_text(tiny_model, out):
    settings = DecoderSettings(
        chat_template='"}} backend: "x" # \\n\n\0é🙂', task_prompts={"a": 'say "hi"'}, threads=3
    )
    linked = link_model(prepare(str(tiny_model), AUTO), out, "tiny", settings)

    config = read_config(out / "tiny")
    assert (config.backend, config.max_batch_size) == ("python", 0)
    assert config.model_transaction_policy.decoupled
    assert [(group.count, group.kind) for group in config.instance_group] == [(1, 2)]
    assert settings_of(linked) == settings
    assert read_config(out / "tiny_logits").parameters["threads"].string_value == "3"


def test_linking_shares_the_weights_and_lays_settings_over_stored_ones(tiny_model, out, tmp_path):
    stored = write_repository(str(tiny_model), AUTO, out, None, DecoderSettings(seed=1, threads=1))
    link_model(stored, tmp_path / "run", "other", DecoderSettings(max_sessions=7))
    linked = link_model(stored, tmp_path / "run", "other", DecoderSettings(seed=2))

    assert settings_of(linked) == DecoderSettings(seed=2, threads=1)
    assert (linked.model_id, linked.manifest.logits_model) == ("other", "other_logits")
    data = tmp_path / "run/other_logits/1/model.onnx.data"
    assert data.samefile(out / "tiny_logits/1/model.onnx.data")


def test_code_in_a_stored_repository_is_left_behind(tiny_model, out, tmp_path):
    stored = write_repository(str(tiny_model), AUTO, out)
    for name in ("model.py", "numpy.py"):
        (stored.folder / name).write_text("raise SystemExit")
    with (out / "tiny/config.pbtxt").open("a") as config:
        config.write('parameters { key: "EXECUTION_ENV_PATH" value { string_value: "env" } }')

    linked = link_model(prepare(str(out), AUTO), tmp_path / "run", "tiny", DecoderSettings())

    assert [path.name for path in linked.folder.glob("*.py")] == ["model.py"]
    assert "SystemExit" not in (linked.folder / "model.py").read_text()
    assert list(read_config(linked.folder.parent).parameters) == ["DESPINA_IS_WHOLE"]


def test_other_models_in_the_repository_are_left_as_they_were(tiny_model, out):
    (out / "resnet/1").mkdir(parents=True)
    (out / "resnet/1/model.onnx").write_text("the user's")
    write_repository(str(tiny_model), AUTO, out, "first")
    before = contents(out)

    write_repository(str(tiny_model), AUTO, out, "second")
    again = write_repository(str(tiny_model), SourceSettings(quantization="int4"), out, "second")

    assert again.manifest.quantization == "int4"
    assert {p: v for p, v in contents(out).items() if "second" not in str(p)} == before
    with pytest.raises(SetupError, match=r"several models \(first, second\)"):
        prepare(str(out), AUTO)


@pytest.mark.parametrize("model_id", ["resnet", "bert", "a/b", "a_b_logits"])
def test_a_name_that_is_taken_is_refused_and_nothing_changes(tiny_model, out, model_id):
    write_repository(str(tiny_model), AUTO, out, "a_b")
    for name in ("resnet", "bert_logits"):
        (out / name / "1").mkdir(parents=True)
    before = contents(out)

    with pytest.raises(SetupError, match=r"already holds another model.*--served-model-name"):
        write_repository(str(tiny_model), AUTO, out, model_id)
    assert contents(out) == before


@pytest.mark.parametrize("model_id", ["..", ".hidden", "x" * 300])
def test_an_id_that_cannot_be_a_folder_is_refused(tiny_model, out, model_id):
    with pytest.raises(SetupError, match="cannot name a model"):
        write_repository(str(tiny_model), AUTO, out, model_id)


def test_a_checkpoint_stays_a_checkpoint_with_a_repository_inside_it(tmp_path):
    model = tiny_checkpoint(tmp_path / "model")
    write_repository(str(model), AUTO, model, "inside")
    assert prepare(str(model), SourceSettings(quantization="none")).model_id == "model"


@pytest.mark.parametrize("option", [{"quantization": "int4"}, {"tokenizer": "someone/other"}])
def test_a_stored_model_refuses_options_that_come_too_late(tiny_model, out, option):
    write_repository(str(tiny_model), AUTO, out)
    with pytest.raises(SetupError, match=rf"--{next(iter(option))}.*already converted"):
        prepare(str(out), SourceSettings(**option))


def test_a_stored_model_that_is_incomplete_or_too_new_says_so(tiny_model, out):
    manifest = write_repository(str(tiny_model), AUTO, out).folder / "despina.json"
    shutil.rmtree(out / "tiny_logits")
    with pytest.raises(SetupError, match="Copy the whole repository"):
        prepare(str(out), AUTO)

    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"logits_model": "../x"}))
    with pytest.raises(SetupError, match="damaged"):
        prepare(str(out), AUTO)

    manifest.write_text('{"format_version": 2, "all_else": "changed"}')
    with pytest.raises(SetupError, match=r"format version 2.*Upgrade"):
        prepare(str(out), AUTO)
