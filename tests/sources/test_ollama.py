"""A model that Ollama has pulled is served by its name there."""

import hashlib
import json

import numpy as np
import pytest

from despina.convert import SourceSettings, default_model_id, prepare, store
from despina.errors import SetupError
from tests.models.readers.test_gguf import logits
from tests.support.gguf_files import converted

USUAL = SourceSettings()


@pytest.fixture
def weights(tmp_path):
    return converted(tmp_path)


@pytest.fixture
def ollama_pull(tmp_path, monkeypatch, hub, weights):
    models = tmp_path / "ollama"
    monkeypatch.setenv("OLLAMA_MODELS", str(models))
    (models / "blobs").mkdir(parents=True)

    def pull(place, **layers):
        listed = []
        for kind, body in ({"model": weights.read_bytes()} | layers).items():
            if body:
                digest = hashlib.sha256(body).hexdigest()
                (models / f"blobs/sha256-{digest}").write_bytes(body)
                kind = f"application/vnd.ollama.image.{kind}"
                listed.append({"mediaType": kind, "digest": f"sha256:{digest}", "size": len(body)})
        manifest = models / "manifests/registry.ollama.ai" / place
        manifest.parent.mkdir(parents=True, exist_ok=True)
        manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed or None}))
        return models

    return pull


@pytest.mark.parametrize(
    ("place", "name", "model_id"),
    [
        ("library/tiny3.2/latest", "tiny3.2", "tiny3.2"),
        ("library/tiny3.2/latest", "tiny3.2:latest", "tiny3.2"),
        ("library/tiny/1b-q4_K_M", "tiny:1b-q4_k_m", "tiny:1b-q4_k_m"),
        ("someone/tiny/1b", "ollama.com/someone/tiny:1b", "ollama.com/someone/tiny:1b"),
    ],
)
def test_its_name_in_ollama_is_its_name(ollama_pull, hub, weights, place, name, model_id):
    ollama_pull(place, template=b"{{ .Prompt }}", license=b"MIT")
    assert prepare(name, USUAL).model_id == default_model_id(name) == model_id
    assert np.array_equal(logits(name), logits(weights))
    assert hub.requests == []


def test_a_hub_id_stays_a_hub_id(ollama_pull, hub):
    ollama_pull("someone/tiny/latest")
    prepare("someone/tiny", USUAL)
    assert "config.json" in hub.downloads


def test_the_modelfiles_sampling_parameters_are_the_defaults(ollama_pull):
    for temperature in (0.25, 0.5):
        stated = {"temperature": temperature, "repeat_penalty": 1.25, "num_ctx": 9}
        ollama_pull("library/tiny/latest", params=json.dumps(stated).encode())
        defaults = prepare("tiny", USUAL).manifest.generation_config
        assert (defaults["temperature"], defaults["repetition_penalty"]) == (temperature, 1.25)


def test_it_is_stored_only_by_a_pull_and_rm_leaves_ollamas_files(ollama_pull):
    models = ollama_pull("library/tiny/1b")
    prepare("tiny:1b", USUAL)
    assert store.stored_models() == []
    pulled = store.pull("tiny:1b", USUAL)
    assert [store.open_stored(model) for model in store.stored_models()] == [pulled]
    store.remove("tiny:1b", downloads=True)
    assert len(list(models.glob("blobs/*"))) == 1


@pytest.mark.parametrize(
    ("name", "layers", "problem"),
    [
        ("tiny:3b", {}, "not among Ollama's models.*OLLAMA_MODELS"),
        ("tiny:1b", {"model": None}, "no GGUF file"),
        ("tiny:1b", {"adapter": b"GGUF"}, "has an ADAPTER"),
    ],
)
def test_what_would_be_another_model_is_refused(ollama_pull, name, layers, problem):
    ollama_pull("library/tiny/1b", **layers)
    with pytest.raises(SetupError, match=problem):
        prepare(name, USUAL)
