import json
import shlex
import subprocess

import pytest

from tests.support.encoders import tiny_encoder, token_vectors, unit
from tests.support.gateway import gateway_client
from tests.support.server import Server, run_despina, wait_for

RED = pytest.approx(unit(token_vectors("red").mean(axis=0)), abs=1e-6)


def printed_command(server):
    return next(line for line in server.log.splitlines() if line.startswith("  curl"))


def embed_red(server, **fields):
    status, reply = server.post("/v1/embeddings", input="red", **fields)
    return reply["data"][0]["embedding"] if status == 200 else None


def listing(folder, *models):
    (folder / "models.json").write_text(json.dumps({"models": models}))
    return folder / "models.json"


def test_alone_it_needs_the_key_and_is_restarted_if_its_process_dies(tmp_path):
    key = {"DESPINA_API_KEY": "sesame"}
    with Server(tiny_encoder(tmp_path / "words"), env=key) as server:

        def run_printed_command():
            command = printed_command(server).replace("$DESPINA_API_KEY", "sesame")
            return json.loads(subprocess.run(shlex.split(command), capture_output=True).stdout)

        assert server.post("/v1/embeddings", input="red")[0] == 401
        vector = run_printed_command()["data"][0]["embedding"]
        server.stub("words").kill()
        wait_for(lambda: "has been restarted" in server.log and server.is_healthy())
        assert run_printed_command()["data"][0]["embedding"] == vector
        assert server.stop() == 0


def test_beside_a_chat_model_each_route_has_its_default_and_loading_is_lazy(tmp_path, tiny_model):
    words = {"path": str(tiny_encoder(tmp_path / "words")), "eager": False}
    path = listing(tmp_path, words, {"path": str(tiny_model)})
    flags = ("--max-num-seqs", 4, "--kv-cache-memory-bytes", "8MiB", "--max-loaded-models", 2)
    with Server("--models-config", path, *flags, "--enable-debug-endpoints") as server:
        assert "--max-num-seqs" in server.log
        assert server.post("/v1/completions", prompt="a", max_tokens=1)[1]["model"] == "tiny"
        assert server.post("/v1/completions", prompt="a", model="words")[0] == 400
        assert server.get("/v1/status")[1]["loaded_models"] == ["tiny"]
        assert embed_red(server) == RED
        assert server.is_healthy()
        settings = server.get("/v1/debug/config")[1]["models"]["tiny"]["settings"]
        assert settings["kv_cache_memory_bytes"] == 8 * 2**20


def test_models_of_a_folder_take_turns_within_the_limit(tmp_path, tiny_model):
    tiny_encoder(tmp_path / "a")
    (tmp_path / "b").symlink_to(tiny_model)
    with Server("--models-dir", tmp_path, "--max-loaded-models", 1) as server:
        assert server.post("/v1/completions", prompt="a", max_tokens=1)[0] == 200
        assert embed_red(server, model="a") == RED
        assert server.get("/v1/status")[1]["loaded_models"] == ["a"]


async def test_converted_it_is_served_headless_and_found_by_a_separate_gateway(tmp_path):
    folder, out = tiny_encoder(tmp_path / "words"), tmp_path / "out"
    pooler = '{"pooling_type": "LAST", "normalize": false}'
    assert run_despina("convert", folder, "--out", out, "--pooler-config", pooler).returncode == 0
    with Server(out, "--headless", all_ports=True) as server:
        direct = subprocess.run(shlex.split(printed_command(server)), capture_output=True)
        assert json.loads(direct.stdout)["embedding"] == pytest.approx(token_vectors("")[-1])
        async with gateway_client(server.grpc_address, heartbeat_timeout=2) as gateway:
            reply = await gateway.send("POST", "/v1/embeddings", json={"input": "red"})
            [item] = (await reply.json())["data"]
            assert item["embedding"] == pytest.approx(token_vectors("")[-1])
            # Triton would let a call to a frozen model hang.
            server.stub("words").suspend()
            reply = await gateway.send("POST", "/v1/embeddings", json={"input": "red"})
            assert reply.status == 503


def test_an_option_that_means_nothing_for_the_model_stops_the_start(tmp_path, tiny_model):
    words = tiny_encoder(tmp_path / "words")
    for model, flag, value, kind in [
        (words, "--max-logprobs", 3, "an embedding model"),
        (tiny_model, "--pooler-config", "{}", "a model that writes text"),
    ]:
        server = Server(model, flag, value).launch()
        assert server.process.wait(60) == 1
        assert f"{flag} means nothing for {model.name}, which is {kind}" in server.log
