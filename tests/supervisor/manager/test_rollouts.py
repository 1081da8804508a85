"""`despina serve REPO`, while its operator adds versions and goes back."""

import shutil
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from tritonclient.grpc import InferenceServerClient
from tritonclient.utils import InferenceServerException

from despina.cli.deployment import deployment_of
from despina.cli.flags import parse
from despina.convert import SourceSettings, write_repository
from despina.errors import SetupError
from despina.machine import PROGRAMS_BYTES
from despina.settings import DecoderSettings
from despina.supervisor.manager.budget import PROCESS_BYTES
from despina.supervisor.manager.catalogue import Catalogue
from tests.support.direct import Direct
from tests.support.server import Server, wait_for
from tests.support.tiny import tiny_checkpoint

PROMPT, NUM_TOKENS = "Once upon a time", 24
ADMIN_LOAD = "/v1/admin/models/team/chat/load"


def add_version(model, repository, model_id="team/chat", **settings):
    write_repository(
        str(model), SourceSettings(), repository, model_id, DecoderSettings(**settings)
    )


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    model = tiny_checkpoint(tmp_path_factory.mktemp("models") / "first", seed=1)
    out = tmp_path_factory.mktemp("served")
    add_version(model, out, max_model_len=100)
    add_version(model, out, "bystander")
    return out


@pytest.fixture(scope="module")
def server(repository):
    """It has the memory for three decoders."""
    memory = ("--max-model-memory", PROGRAMS_BYTES + 3 * PROCESS_BYTES - 10**7)
    rights = ("--enable-admin-endpoints", "--triton-unrestricted")
    with Server(repository, "--threads", 1, *rights, *memory, all_ports=True) as server:
        yield server


@pytest.fixture(scope="module")
def triton(server):
    with InferenceServerClient(server.grpc_address) as client:
        yield client


def complete(server, model="team/chat"):
    body = {"prompt": [PROMPT] * 2, "max_tokens": NUM_TOKENS, "temperature": 0}
    status, reply = server.post("/v1/completions", model=model, **body)
    assert status == 200, reply
    [text] = {choice["text"] for choice in reply["choices"]}
    return text


@contextmanager
def under_load(server):
    """Yields the set of all that is answered meanwhile."""
    answers, is_over = set(), threading.Event()

    def keep_asking():
        while not is_over.wait(0.1):
            answers.add(complete(server))

    with ThreadPoolExecutor() as pool:
        askers = [pool.submit(keep_asking) for _ in range(2)]
        try:
            yield answers
            answers.add(complete(server))
        finally:
            is_over.set()
        for asker in askers:
            asker.result()


def living(triton, name="team_chat"):
    rows = [row for row in triton.get_model_repository_index().models if row.name == name]
    return [row.version for row in rows if row.state in ("READY", "UNLOADING")]


def context_of(server):
    return server.get("/v1/models/team/chat")[1]["max_model_len"]


def test_a_load_with_nothing_new_starts_no_process(server, triton):
    assert complete(server, "bystander") == complete(server)
    pids = server.stub("team_chat").pid, server.stub("team_chat_logits").pid

    triton.load_model("team_chat")
    urllib.request.urlopen(f"{server.triton_http_url}/v2/repository/models/team_chat/load", b"{}")
    assert server.post(ADMIN_LOAD)[0] == 200

    assert (server.stub("team_chat").pid, server.stub("team_chat_logits").pid) == pids


def test_versions_come_and_go_under_load(server, triton, repository, vision_model):
    first = complete(server)
    with under_load(server) as answers:
        add_version(vision_model, repository, max_model_len=200)
        assert server.post(ADMIN_LOAD)[0] == 200
        second = Direct(server, "team/chat", version=2).generate(PROMPT, max_tokens=NUM_TOKENS)
        assert (complete(server), context_of(server)) == (second["text"], 200)
        wait_for(lambda: living(triton) == living(triton, "team_chat_vision") == ["2"])

        config = repository / "team_chat/config.pbtxt"
        config.write_text(config.read_text() + "version_policy { all {} }")
        triton.load_model("team_chat")
        old = Direct(server, "team/chat", version=1).generate(PROMPT, max_tokens=NUM_TOKENS)
        assert (old["text"], complete(server)) == (first, second["text"])

        for model in repository.glob("team_chat*/2"):
            shutil.rmtree(model)
        triton.load_model("team_chat")
        assert (complete(server), context_of(server)) == (first, 100)
        wait_for(lambda: not living(triton, "bystander"))
        wait_for(lambda: living(triton) == ["1"] and not living(triton, "team_chat_vision"))
    assert answers == {first, second["text"]} and first != second["text"]


def test_a_version_that_cannot_load_is_reported_and_the_old_one_serves_on(
    server, triton, repository, tiny_model
):
    before = complete(server)
    add_version(tiny_model, repository, lora_modules={"a": "/none"})

    with under_load(server) as answers:
        with pytest.raises(InferenceServerException, match=r"cannot be loaded.*/none"):
            triton.load_model("team_chat")
        assert server.is_healthy()

    assert answers == {before}
    wait_for(lambda: living(triton, "team_chat_logits") == ["1"])
    wait_for(lambda: server.request("DELETE", ADMIN_LOAD.removesuffix("/load"))[0] == 200)
    assert server.post(ADMIN_LOAD)[0] == 503
    assert complete(server) == before


def test_versions_that_do_not_fit_are_refused(server, repository, tiny_model):
    before = complete(server, "bystander")
    for _ in range(3):
        add_version(tiny_model, repository, "bystander")
    with (repository / "bystander/config.pbtxt").open("a") as config:
        config.write("version_policy { all {} }")

    status, reply = server.post("/v1/admin/models/bystander/load")

    assert status == 503 and "does not fit in memory" in reply["error"]["message"]
    assert complete(server, "bystander") == before


def deployment(*arguments):
    return deployment_of(parse(["serve", *map(str, arguments)], {})[1])


def test_a_folder_of_converted_models_is_a_models_dir(repository):
    models = deployment("--models-dir", repository).models
    names = {model.id: model.aliases for model in models}
    assert names == {"bystander": (), "team_chat": ("team/chat",)}


def test_a_pipeline_refuses_a_new_version(tiny_model, tmp_path):
    add_version(tiny_model, tmp_path / "out")
    pipeline = deployment(tmp_path / "out", "--pipeline-parallel-size", 2)
    with closing(Catalogue(pipeline, tmp_path / "run")) as catalogue:
        [model] = catalogue
        catalogue.link(model)
        add_version(tiny_model, tmp_path / "out")

        with pytest.raises(SetupError, match="only when its nodes are restarted"):
            catalogue.link(model)
    assert not (tmp_path / "run/team_chat/2").exists()
