import logging

import pytest
from gguf import GGMLQuantizationType as Type

from despina.cli.main import main
from despina.convert import SourceSettings, prepare, write_repository
from despina.errors import in_units
from despina.runners import packed_store
from tests.support.forward import Forward
from tests.support.gguf_files import converted, rewrite
from tests.support.hub import MODEL
from tests.support.tiny import tiny_checkpoint


@pytest.fixture
def despina(hub, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(logging.getLogger("despina"), "setLevel", lambda _: None)

    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        return "".join(capsys.readouterr())

    return run


def listed(despina):
    return [line.split() for line in despina("list").splitlines()[1:]]


def test_a_pulled_model_is_listed_and_served_with_no_network(despina, hub):
    assert listed(despina) == []
    assert f"{MODEL} is ready: int8" in despina("pull", MODEL)
    [(name, quantization, converted, _, packed, downloaded, unit)] = listed(despina)
    assert (name, quantization, packed, unit) == (MODEL, "int8", "-", "MB")
    assert float(downloaded) == round(sum(map(len, hub.files.values())) / 1e6, 1)
    assert float(converted) > 0
    hub.requests.clear()
    prepare(MODEL, SourceSettings())
    assert hub.requests == []


def test_pulling_again_gets_a_newer_commit(despina, hub, tmp_path):
    despina("pull", MODEL)
    hub.publish(tiny_checkpoint(tmp_path / "newer", max_position_embeddings=99))
    despina("pull", MODEL)
    assert prepare(MODEL, SourceSettings()).manifest.context_length == 99


def test_rm_takes_one_models_conversions_and_its_downloads_only_if_asked(despina, tmp_path):
    folder = tiny_checkpoint(tmp_path / "own")
    for arguments in ([MODEL], [MODEL, "--quantization", "none"], [folder]):
        despina("pull", *arguments)
    assert "--downloads removes them" in despina("rm", MODEL)
    assert [row[:2] for row in listed(despina)] == [["own", "int8"]]
    assert list((tmp_path / "downloads").rglob("*.safetensors"))

    despina("rm", MODEL, "--downloads")
    assert not list((tmp_path / "downloads").rglob("*.safetensors"))
    despina("rm", "own", "--downloads")
    assert listed(despina) == []
    assert (folder / "model.safetensors").exists()


def test_packed_weights_are_listed_and_removed_with_their_model(despina, tmp_path):
    Forward(prepare(MODEL, SourceSettings()))
    Forward(write_repository(MODEL, SourceSettings(), tmp_path / "elsewhere"))
    own, other = listed(despina)
    assert other[:3] == ["packed-weights", "-", "-"]
    assert float(own[4]) == pytest.approx(float(other[3]), abs=1)

    despina("rm", MODEL)
    assert listed(despina) == [other]
    despina("rm", "packed-weights")
    assert packed_store.entries() == []


@pytest.mark.parametrize("name", ["someone/else", "..", "*"])
def test_rm_of_an_unknown_name_removes_nothing(despina, name):
    despina("pull", MODEL)
    assert "despina list shows the names" in despina("rm", name, "--downloads", status=1)
    assert len(listed(despina)) == 1


def test_a_refused_model_is_not_listed(despina, hub):
    hub.files["config.json"] = b'{"model_type": "mamba"}'
    despina("pull", MODEL, status=1)
    assert listed(despina) == []


def test_each_gguf_file_of_a_repository_is_a_model_of_its_own(despina, hub, tmp_path):
    exact = converted(tmp_path, "qwen3")
    small = rewrite(exact, tmp_path / "a.gguf", {"general.file_type": 7}, lambda _: Type.Q8_0)
    hub.files = {"tiny-F32.gguf": exact.read_bytes(), "tiny-Q8_0.gguf": small.read_bytes()}
    despina("pull", f"{MODEL}:F32")
    assert f"{MODEL}:Q8_0 is ready: Q8_0" in despina("pull", f"{MODEL}:Q8_0")
    assert [(*row[:2], *row[-2:]) for row in listed(despina)] == [
        (f"{MODEL}:F32", "int8", *in_units(exact.stat().st_size).split()),
        (f"{MODEL}:Q8_0", "Q8_0", *in_units(small.stat().st_size).split()),
    ]
    despina("rm", f"{MODEL}:F32", "--downloads")
    assert [row[0] for row in listed(despina)] == [f"{MODEL}:Q8_0"]
    assert [path.name for path in (tmp_path / "downloads").rglob("*.gguf")] == ["tiny-Q8_0.gguf"]
    assert len(list((tmp_path / "downloads").glob("*/blobs/*"))) == 1
