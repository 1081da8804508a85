import threading

import pytest
from huggingface_hub import constants

from tests.support.hub import Hub
from tests.support.tiny import tiny_checkpoint


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        hub.publish(tiny_checkpoint(tmp_path / "published", shards=2))
        url = f"http://127.0.0.1:{hub.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("DESPINA_CACHE_DIR", str(tmp_path / "cache"))
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        yield hub
        hub.shutdown()
