import shutil

import pytest

from despina.convert import SourceSettings, link_model, prepare, write_repository
from despina.convert.existing import add_decoder
from despina.convert.repository import open_version, served_companions
from despina.convert.templates import read_config, stored_parameters
from despina.convert.versions import served_versions, versions_of
from despina.errors import SetupError
from despina.settings import DecoderSettings
from tests.support.exports import TOKENIZER
from tests.support.forward import Forward
from tests.support.tiny import tiny_checkpoint
from tests.support.user_repository import contents, onnx_repository

AUTO = SourceSettings()


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("models") / "other", seed=1)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def add(tiny_model, out):
    def add(model=tiny_model, **settings):
        return write_repository(str(model), AUTO, out, "chat", DecoderSettings(**settings))

    return add


def append_to_config(model, text):
    with (model / "config.pbtxt").open("a") as config:
        config.write(text + "\n")


def parameter(name, value):
    return f'parameters {{ key: "{name}" value {{ string_value: "{value}" }} }}'


def names(folders):
    return [folder.name for folder in folders]


def answer(prepared):
    return Forward(prepared, threads=1).greedy([50], 8)


def stamps(folder):
    return {path: (path.lstat().st_ino, path.lstat().st_ctime_ns) for path in folder.rglob("*")}


def test_converting_again_adds_a_version_and_changes_no_file(add, out, tiny_model, other_model):
    first = add()
    (out / "chat/2").mkdir()
    (out / "chat/2/mine.txt").write_text("not finished")
    (out / "chat_logits/notes.md").write_text("why")
    append_to_config(out / "chat", "# my edit")
    before = contents(out)

    third = add(other_model)

    assert before.items() <= contents(out).items()
    assert third == prepare(str(out), AUTO)
    assert names(versions_of(out / "chat_logits")) == ["1", "3"]
    assert answer(first) == answer(prepare(str(tiny_model), AUTO))
    assert answer(third) == answer(prepare(str(other_model), AUTO)) != answer(first)


def test_attaching_again_adds_a_version_and_changes_no_file(tmp_path):
    models, source = onnx_repository(tmp_path / "models"), SourceSettings(tokenizer=str(TOKENIZER))
    first = add_decoder(models, source, "chat", DecoderSettings(max_num_seqs=3))
    shutil.copytree(models / "tinyllama_onnx/1", models / "tinyllama_onnx/7")
    before = contents(models)

    second = add_decoder(models, source, "chat", DecoderSettings(max_num_seqs=5))

    assert before.items() <= contents(models).items()
    assert (first.manifest.logits_version, second.manifest.logits_version) == (1, 7)
    served = prepare(str(models), AUTO)
    assert (served.folder.name, stored_parameters(served.folder)) == ("2", {"max_num_seqs": "5"})


@pytest.mark.parametrize(
    ("policy", "served"),
    [
        ("", ["10"]),
        ("version_policy { all {} }", ["1", "2", "10"]),
        ("version_policy { latest { num_versions: 2 } }", ["2", "10"]),
        ("version_policy { specific { versions: [2, 1, 5] } }", ["1", "2"]),
    ],
)
def test_the_version_policy_chooses_as_in_triton(tmp_path, policy, served):
    for name in ("1", "2", "10", "011", "warmup"):
        (tmp_path / name).mkdir()
    (tmp_path / "12").write_text("a file")
    append_to_config(tmp_path, policy)

    assert names(served_versions(tmp_path)) == served


def test_a_policy_or_a_version_that_cannot_be_served_says_why(add, out):
    add()
    shutil.copytree(out / "chat/1", out / "chat/2")
    with pytest.raises(SetupError, match=r"chat/2 needs .*chat_logits/2"):
        prepare(str(out), AUTO)

    append_to_config(out / "chat", "version_policy { specific { versions: 3 } }")
    with pytest.raises(SetupError, match=r"version folders are: 1, 2.*version_policy"):
        prepare(str(out), AUTO)


def test_each_version_has_its_own_options_and_the_operators_parameters(add, out):
    first = add(max_model_len=64, seed=1).folder
    append_to_config(out / "chat", parameter("threads", 3) + parameter("max_sessions", 9))
    second = add(max_model_len=32, max_sessions=5).folder
    third = add().folder

    operators = {"threads": "3", "max_sessions": "9"}
    assert stored_parameters(first) == operators | {"max_model_len": "64", "seed": "1"}
    assert stored_parameters(second) == operators | {"max_model_len": "32", "max_sessions": "5"}
    assert stored_parameters(third) == operators

    config = out / "chat/config.pbtxt"
    config.write_text(
        config.read_text().replace('"64"', '"48"').replace('"seed"', '"max_logprobs"')
    )
    for folder in (first, second, third):
        assert stored_parameters(folder)["max_model_len"] == "48"
        assert "seed" not in stored_parameters(folder)


def test_a_run_time_repository_follows_its_source_and_touches_nothing_else(add, out, tmp_path):
    run, ranks = tmp_path / "run", {"m_rank1": DecoderSettings(seed=8)}

    def link():
        return link_model(prepare(str(out), AUTO), run, "m", DecoderSettings(seed=7), ranks)

    add(max_model_len=64, seed=1)
    (link().folder / "placement.json").touch()
    before = stamps(run)
    link()
    assert stamps(run) == before

    add(max_model_len=32, seed=2)
    assert link().folder == run / "m/2"
    assert {path: at for path, at in before.items() if path.parent != run}.items() <= stamps(
        run
    ).items()
    assert [stored_parameters(run / folder) for folder in ("m/1", "m/2", "m_rank1/2")] == [
        {"max_model_len": "64", "seed": "7"},
        {"max_model_len": "32", "seed": "7"},
        {"max_model_len": "32", "seed": "8"},
    ]
    assert (
        open_version(run / "m/2")
        .manifest.graph_path(run / "m/2")
        .samefile(out / "chat_logits/2/model.onnx")
    )

    (out / "chat/3").mkdir()
    append_to_config(out / "chat", "version_policy { specific { versions: 1 } }")
    assert link().folder == run / "m/1"
    assert served_companions(run / "m") == ["m_logits"]
    for model in run.iterdir():
        assert read_config(model).version_policy.specific.versions == [1]

    shutil.rmtree(out / "chat/2")
    link()
    assert [names(versions_of(model)) for model in run.iterdir()] == [["1"]] * 3
