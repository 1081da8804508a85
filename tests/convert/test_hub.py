import os
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import constants

from despina.convert import SourceSettings, prepare
from despina.errors import SetupError
from despina.sources.locate import open_source
from tests.support.hub import MODEL, SocksProxy
from tests.support.tiny import tiny_checkpoint


def fetch(model=MODEL, **settings):
    return prepare(model, SourceSettings(**settings))


def test_only_the_needed_files_are_downloaded(hub, tmp_path):
    needed = set(hub.files)
    for name in ("pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx", "model.py"):
        hub.files[name] = b"not needed"

    prepared = fetch(download_dir=tmp_path / "chosen")

    assert (prepared.model_id, prepared.folder.parent.name) == (MODEL, "someone_tiny")
    assert sorted(hub.downloads) == sorted(needed)
    assert list((tmp_path / "chosen").rglob("config.json"))
    assert not (tmp_path / "downloads").exists()


def test_a_converted_model_needs_neither_the_hub_nor_its_download(hub, tmp_path):
    first = fetch()
    shutil.rmtree(tmp_path / "downloads")
    hub.requests.clear()
    assert fetch() == first
    assert hub.requests == []


def test_a_downloaded_model_converts_while_the_hub_is_down(hub, tmp_path):
    fetch()
    shutil.rmtree(tmp_path / "cache")
    hub.outage = 503
    assert fetch(quantization="int4").manifest.quantization == "int4"


def test_naming_a_branch_moves_to_its_newest_commit(hub, tmp_path):
    old, old_commit = fetch(), hub.commit
    assert fetch(revision=old_commit) == old
    hub.publish(tiny_checkpoint(tmp_path / "newer", max_position_embeddings=99))

    assert fetch() == old
    assert fetch(revision="main").manifest.context_length == 99
    assert fetch().manifest.context_length == 99
    assert fetch(revision=old_commit) == old


def test_a_branch_that_moves_during_a_download_mixes_no_commits(hub):
    source = open_source(MODEL, SourceSettings())
    listed = hub.files["config.json"]
    hub.earlier[hub.commit] = hub.files
    hub.files = hub.files | {"config.json": b"{}"}
    assert source.path("config.json").read_bytes() == listed


def test_another_branchs_download_never_stands_in_for_main(hub, tmp_path):
    main = hub.files
    hub.publish(tiny_checkpoint(tmp_path / "dev", max_position_embeddings=99))
    fetch(revision="dev")
    hub.files, hub.outage = main, 503
    for revision in ("main", None):
        with pytest.raises(SetupError, match="hub answered 503"):
            fetch(revision=revision)
    assert fetch(revision="dev").manifest.context_length == 99
    hub.outage = None
    assert fetch().manifest.context_length == 2048


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub):
    hub.files["config.json"] = b'{"model_type": "mamba"}'
    with pytest.raises(SetupError, match="unsupported architecture 'mamba'"):
        fetch()
    assert hub.downloads == ["config.json"]


def test_a_gated_model_asks_for_a_token_and_then_uses_it(hub):
    hub.token = "open-sesame"
    with pytest.raises(SetupError, match=r"is gated.*--hf-token"):
        fetch()
    assert fetch(hf_token="open-sesame").model_id == MODEL


def test_a_download_that_was_cut_short_is_reported_and_can_be_repeated(hub):
    hub.cut_short = "model-00002-of-00002.safetensors"
    with pytest.raises(SetupError, match=r"cut short.*try again"):
        fetch()
    hub.cut_short = None
    assert fetch().model_id == MODEL


def test_unknown_names_and_an_outage_are_told_apart(hub, monkeypatch):
    with pytest.raises(SetupError, match=r"no such model.*spelling"):
        fetch("someone/else")
    with pytest.raises(SetupError, match="no revision 'v9'"):
        fetch(revision="v9")
    with pytest.raises(SetupError, match="neither a folder nor a hub id"):
        fetch("my model")
    hub.outage = 503
    with pytest.raises(SetupError, match=r"hub answered 503.*Check the network"):
        fetch()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SetupError, match="offline mode is on"):
        fetch()


def test_a_mistyped_token_is_not_repeated_in_the_message(hub):
    with pytest.raises(SetupError) as refusal:
        fetch(hf_token="secret\nsecret")
    assert "secret" not in str(refusal.value)


def test_a_model_downloads_through_a_socks_proxy(hub, tmp_path):
    # The hub client reads these once, so this takes a process of its own.
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    env |= {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_CACHE": str(tmp_path / "downloads")}
    program = f"from despina.convert import *; prepare({MODEL!r}, SourceSettings())"
    with SocksProxy(hub) as proxy:
        env["ALL_PROXY"] = f"socks5://127.0.0.1:{proxy.server_address[1]}"
        subprocess.run([sys.executable, "-c", program], env=env, check=True)
    assert proxy.num_connections and "config.json" in hub.downloads
