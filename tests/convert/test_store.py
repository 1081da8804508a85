import shutil

import pytest
from huggingface_hub import scan_cache_dir
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

from despina.convert import SourceSettings, cache, default_model_id, prepare, store
from despina.errors import SetupError
from tests.support.gguf_files import converted
from tests.support.hub import MODEL
from tests.support.tiny import tiny_checkpoint

USUAL = SourceSettings()


def names():
    return [model.name for model in store.stored_models()]


def test_a_served_hub_model_is_stored_but_a_folder_only_once_pulled(hub, tmp_path):
    folder = str(tiny_checkpoint(tmp_path / "private"))
    prepare(folder, USUAL)
    served = prepare(MODEL, USUAL)
    assert names() == [MODEL]
    pulled = store.pull(folder, USUAL)

    hub.requests.clear()
    shutil.rmtree(folder)
    assert names() == ["private", MODEL]
    assert [prepare(str(model.path), USUAL) for model in store.stored_models()] == [pulled, served]
    assert hub.requests == []


def test_a_name_stands_for_its_last_pull_whatever_is_served_later(hub):
    digests = []
    for quantization in ("int4", "none", "int4"):
        store.pull(MODEL, SourceSettings(quantization=quantization))
        prepare(MODEL, USUAL)
        [model] = store.stored_models()
        assert store.open_stored(model).quantization == quantization
        digests.append(model.digest)
    assert digests[0] == digests[2] != digests[1]


def test_no_token_is_stored(hub, tmp_path):
    store.pull(MODEL, SourceSettings(hf_token="open-sesame"))
    assert not any(b"sesame" in path.read_bytes() for path in tmp_path.glob("cache/**/*.json"))


@pytest.mark.parametrize("spelling", ["hf.co/{}", "https://huggingface.co/{}", "hf.co/{}:latest"])
def test_the_hubs_address_is_a_name_too(hub, spelling):
    name = spelling.format(MODEL)
    assert store.pull(name, USUAL).model_id == default_model_id(name) == MODEL
    store.remove(name)
    assert names() == []


def test_a_pull_tells_each_files_bytes(hub):
    seen = []
    store.pull(MODEL, USUAL, seen.append)
    last = {each.file: (each.completed_bytes, each.total_bytes) for each in seen if each.file}
    assert last == {name: (len(body), len(body)) for name, body in hub.files.items()}
    assert seen[-1].status == "converting"


def test_an_older_converters_model_is_made_again_but_never_downloaded(hub, monkeypatch, tmp_path):
    old = store.pull(MODEL, SourceSettings(quantization="int4"))
    monkeypatch.setattr(cache, "RECIPE", cache.RECIPE + 1)
    hub.requests.clear()
    new = store.open_stored(*store.stored_models())
    assert new.repository != old.repository and new.quantization == "int4"
    assert [model.path for model in store.stored_models()] == [new.folder.parent]
    assert hub.requests == []

    monkeypatch.setattr(cache, "RECIPE", cache.RECIPE + 1)
    shutil.rmtree(tmp_path / "downloads")
    hub.downloads.clear()
    with pytest.raises(SetupError, match=r"no longer on disk\. Pull it again"):
        store.open_stored(*store.stored_models())
    assert hub.downloads == []


def test_a_held_model_is_not_removed_nor_is_any_other_of_its_name(hub, tmp_path):
    store.pull(MODEL, SourceSettings(quantization="int4"))
    with (
        store.hold(store.pull(MODEL, USUAL).folder),
        pytest.raises(cache.ModelInUse, match="Unload"),
    ):
        store.remove(MODEL, downloads=True)
    assert len(store.conversions()) == 2
    assert list(tmp_path.glob("downloads/**/*.safetensors"))

    [model] = store.stored_models()
    store.remove(MODEL)
    assert store.conversions() == []
    with pytest.raises(SetupError, match="just been removed"), store.hold(model.path):
        pass


def test_a_model_is_not_removed_while_it_is_being_converted(hub):
    refusals = []

    def try_to_remove(progress):
        if progress.status == "converting":
            with pytest.raises(cache.ModelInUse) as refusal:
                store.remove(MODEL)
            refusals.append(refusal)

    store.pull(MODEL, USUAL, try_to_remove)
    assert refusals and names() == [MODEL]


def test_an_old_version_stays_while_it_is_held_or_is_the_last_pull(hub, tmp_path):
    def version(seed, make=prepare):
        return make(str(tiny_checkpoint(tmp_path / "own", seed=seed)), USUAL).repository

    pulled, held, unheld = version(0, store.pull), version(1), version(2)
    with store.hold(held):
        version(3), version(4)
    assert [each.exists() for each in (pulled, held, unheld)] == [True, True, False]


@pytest.mark.parametrize("tag", ["", ":F32"])
def test_shared_weights_go_with_the_last_repository_that_has_them(hub, tmp_path, tag):
    """A copy of a repository has its commits too, and the hub client keeps its bytes once."""
    weights = converted(tmp_path, "qwen3").read_bytes()
    hub.files = {"tiny-F32.gguf": weights}
    downloads = tmp_path / "downloads"
    for name in (MODEL, f"{MODEL}-copy"):
        store.pull(name + tag, USUAL)
    for blob in list(downloads.glob("models--*/blobs/*")):
        assert publish_blob_to_shared_store(
            blob_path=str(blob), xet_hash="a" * 64, cache_dir=downloads, expected_size=len(weights)
        )

    assert "freed 0 B" in store.remove(MODEL + tag, downloads=True)[-1]
    [left] = downloads.glob("*/snapshots/*/*.gguf")
    assert "tiny-copy" in str(left) and left.read_bytes() == weights
    store.remove(f"{MODEL}-copy{tag}", downloads=True)
    assert scan_cache_dir(downloads).size_on_disk == 0


def test_downloads_that_the_hub_client_cannot_read_are_not_passed_over(hub, tmp_path):
    store.pull(MODEL, USUAL)
    next(tmp_path.glob("downloads/*/blobs/*")).unlink()
    with pytest.raises(SetupError, match=r"cannot read the downloads.*by hand"):
        store.remove(MODEL, downloads=True)
