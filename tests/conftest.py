import json
import os
import threading

# Before gRPC is imported. Its fork handlers restart its threads, which aborts a test that forks.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"

import hypothesis
import pytest
from huggingface_hub import constants

from tests.support.encoders import MINILM
from tests.support.hub import Hub
from tests.support.scheduling import schedule
from tests.support.scripted import scripted_checkpoint
from tests.support.scripts import SCRIPTS
from tests.support.server import Server
from tests.support.speech import tiny_whisper_checkpoint
from tests.support.tiny import tiny_checkpoint
from tests.support.towers import write_seeing
from tests.support.vision import tiny_vision_checkpoint

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):  # One of xdist's workers.
        schedule(items)


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """Keeps the user's options out of the tests, and the tests' models out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("DESPINA_")]:
            patch.delenv(name)
        patch.setenv("DESPINA_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random Llama named `tiny`, whose greedy replies never end by themselves."""
    return tiny_checkpoint(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    flags = ("--enable-admin-endpoints", "--enable-debug-endpoints")
    with Server(tiny_model, "--threads", 1, *flags, all_ports=True) as server:
        yield server


@pytest.fixture(scope="session")
def scripted_server(tmp_path_factory):
    """Serves a model named `scripted`, which says what `SCRIPTS` tells it to."""
    model = scripted_checkpoint(tmp_path_factory.mktemp("models") / "scripted", SCRIPTS)
    with Server(model, "--threads", 1, all_ports=True) as server:
        yield server


@pytest.fixture(scope="session")
def drafting_server(tmp_path_factory, tiny_model):
    """Serves `tiny` and `scripted`. On other servers, whether a draft is made depends on timing.

    It alone has no limit on logprobs.
    """
    folder = tmp_path_factory.mktemp("models")
    paths = {"tiny": tiny_model, "scripted": scripted_checkpoint(folder / "scripted", SCRIPTS)}
    models = [{"id": name, "path": str(path)} for name, path in paths.items()]
    (listing := folder / "models.json").write_text(json.dumps({"models": models}))
    flags = ("--threads", 1, "--spec-tokens", 8, "--max-logprobs", -1)
    with Server("--models-config", listing, *flags) as server:
        yield server


@pytest.fixture(scope="session")
def smollm_server():
    """Unquantised, so that it can be held to the recorded answers of Transformers."""
    with Server(SMOLLM, "--quantization", "none") as server:
        yield server


@pytest.fixture(scope="session")
def minilm_server():
    flags = ("--max-queue-depth", 3, "--enable-debug-endpoints")
    with Server(MINILM, *flags, all_ports=True) as server:
        yield server


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """A random Idefics3 named `seeing`."""
    return tiny_vision_checkpoint(tmp_path_factory.mktemp("models") / "seeing")


@pytest.fixture(scope="session")
def vision_server(vision_model):
    """Unquantised, like `smollm_server`. Its short steps cut most tiles in two."""
    flags = ("--quantization", "none", "--kv-cache-dtype", "float32", "--enable-admin-endpoints")
    limits = ("--max-num-batched-tokens", 50, "--limit-mm-per-prompt", '{"image": 4}')
    with Server(vision_model, "--threads", 1, *flags, *limits, all_ports=True) as server:
        yield server


@pytest.fixture(scope="session")
def hearing_server(tmp_path_factory):
    """Serves a tiny `whisper`, and a tiny `gemma` that sees and hears."""
    folder = tmp_path_factory.mktemp("models")
    models = tiny_whisper_checkpoint(folder / "whisper"), write_seeing(folder / "gemma", "gemma4-e")
    with Server(*models, "--threads", 1) as server:
        yield server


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
