"""`despina serve --headless` with no MODEL and room for three, behind a separate gateway."""

import asyncio
import threading
from datetime import UTC, datetime

import ollama
import pytest
import tritonclient.grpc

from despina.cli.commands import DEFAULT_MODEL
from despina.protocol.catalogue import MANAGER
from tests.support.direct import Direct
from tests.support.encoders import tiny_encoder
from tests.support.gateway import eventually, gateway_client
from tests.support.hub import MODEL, Hub
from tests.support.server import Server, is_alive, run_despina, wait_for
from tests.support.tiny import tiny_checkpoint
from tests.support.vision import tiny_vision_checkpoint

KV_BUDGET = 6_000_000


@pytest.fixture(scope="module")
def home(tmp_path_factory, tiny_model):
    """A hub, and the variables of a user who has pulled some models."""
    folder = tmp_path_factory.mktemp("home")
    with Hub() as hub:
        hub.publish(tiny_model)
        hub.names.add(DEFAULT_MODEL)
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HUB_CACHE": str(folder / "downloads"),
            "DESPINA_CACHE_DIR": str(folder / "cache"),
        }
        for model in (tiny_vision_checkpoint(folder / "seeing"), tiny_encoder(folder / "words")):
            assert run_despina("pull", model, env=env).returncode == 0
        yield hub, env
        hub.shutdown()


@pytest.fixture(scope="module")
def server(home):
    room = ("--max-model-memory", "620MB", "--kv-cache-memory-bytes", KV_BUDGET)
    with Server("--headless", "--enable-admin-endpoints", "--threads", 1, *room, env=home[1]) as it:
        yield it


@pytest.fixture
async def gateway(server):
    flags = {"enable_admin_endpoints": True, "enable_debug_endpoints": True}
    async with gateway_client(server.grpc_address, **flags) as client:
        await client.wait_for_health()
        for name in await loaded(client) - {DEFAULT_MODEL}:
            await client.send("DELETE", f"/v1/admin/models/{name}")
        await client.text(model=DEFAULT_MODEL)
        yield client


@pytest.fixture
def sdk(gateway):
    return ollama.AsyncClient(gateway.url)


async def loaded(gateway):
    return {
        each["name"].removesuffix(":latest") for each in (await gateway.get("/api/ps"))["models"]
    }


async def until_loaded(gateway, *names):
    async def are_loaded():
        return await loaded(gateway) == set(names)

    await eventually(are_loaded)


async def test_a_stored_model_is_listed_as_it_will_be_before_it_is_loaded(gateway, sdk):
    async def listed():
        tags = {each["name"]: each for each in (await gateway.get("/api/tags"))["models"]}
        cards = (await gateway.get("/v1/models"))["data"]
        return tags, {card["id"]: card["max_model_len"] for card in cards}

    before = tags, contexts = await listed()
    assert await loaded(gateway) == {DEFAULT_MODEL}
    assert next(iter(contexts)) == DEFAULT_MODEL and all(contexts.values())
    assert "vision" in tags["seeing:latest"]["capabilities"]
    assert (await sdk.show("words")).capabilities == ["embedding"]
    assert all(each["size"] > 1000 for each in tags.values())

    await asyncio.gather(gateway.text(model="seeing"), sdk.embed("words", "red"))

    assert await loaded(gateway) == {DEFAULT_MODEL, "seeing", "words"}
    assert await listed() == before


async def test_the_kv_budget_follows_the_loaded_models(gateway, sdk):
    async def pools():
        models = (await gateway.get("/v1/debug/kv"))["models"].values()
        return sorted(each["num_blocks"] * each["block_bytes"] for each in models)

    async def are(*sizes):
        return await pools() == pytest.approx(sizes, rel=0.02)

    answer = await gateway.text()
    await eventually(lambda: are(KV_BUDGET))
    await asyncio.gather(gateway.text(model="seeing"), sdk.embed("words", "red"))
    await eventually(lambda: are(0, KV_BUDGET / 2, KV_BUDGET / 2))
    assert await gateway.text() == answer
    await sdk.generate("seeing", keep_alive=0)
    await eventually(lambda: are(0, KV_BUDGET))


async def test_keep_alive_ends_a_stay_and_the_process_with_it(gateway, sdk, server):
    await sdk.generate("seeing", "Hi", options={"num_predict": 1}, keep_alive="1h30m")
    stub = server.stub("seeing")
    expiries = {each.model: each.expires_at for each in (await sdk.ps()).models}
    left = expiries["seeing:latest"] - datetime.now(UTC)
    assert 5000 < left.total_seconds() <= 5400 and expiries[f"{DEFAULT_MODEL}:latest"].year == 2300

    reply = await sdk.generate("seeing", "Hi", options={"num_predict": 3}, keep_alive=0)
    await sdk.generate(DEFAULT_MODEL, "Hi", options={"num_predict": 1}, keep_alive=0)
    await sdk.embed("words", "red", keep_alive="10ms")

    assert reply.eval_count == 3
    await until_loaded(gateway, DEFAULT_MODEL)
    await asyncio.to_thread(wait_for, lambda: not is_alive(stub))
    await asyncio.to_thread(wait_for, lambda: len(server.loaded_in_triton()) == 2)


async def test_a_model_is_pulled_served_evicted_and_deleted(gateway, sdk, home):
    hub, env = home
    hub.requests.clear()
    assert (await gateway.post(model=MODEL)).status == 404
    assert hub.requests == []

    steps = [step async for step in await sdk.pull(f"hf.co/{MODEL}", stream=True)]

    assert (steps[0].status, steps[-1].status) == ("pulling manifest", "success")
    await sdk.embed("words", "red")
    await gateway.text(model="seeing")
    await gateway.text(model=DEFAULT_MODEL)
    assert await gateway.text(model=f"hf.co/{MODEL.upper()}:latest") == await gateway.text()
    assert await loaded(gateway) == {DEFAULT_MODEL, "seeing", MODEL}
    refusal = await asyncio.to_thread(run_despina, "rm", MODEL, env=env)
    assert refusal.returncode == 1 and "is in use" in refusal.stderr

    assert (await sdk.delete(MODEL)).status == "success"

    assert (await gateway.post(model=MODEL)).status == 404
    with pytest.raises(ollama.ResponseError, match="default model"):
        await sdk.delete(DEFAULT_MODEL)


async def test_a_pull_reaches_only_the_hub(sdk, tiny_model):
    for name, cause in [(str(tiny_model), "not a model on the hub"), ("no/such", "no/such")]:
        with pytest.raises(ollama.ResponseError, match=cause):
            await sdk.pull(name)


async def test_what_is_pulled_meanwhile_is_served_also_to_tritons_own_callers(
    gateway, server, home, tmp_path
):
    pulled = tiny_checkpoint(tmp_path / "late", seed=1)
    assert (await asyncio.to_thread(run_despina, "pull", pulled, env=home[1])).returncode == 0

    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as triton:
        await asyncio.to_thread(triton.load_model, "late")
        assert {"late", "late_logits"} <= server.loaded_in_triton()
        direct = Direct(server, "late").generate("Once upon a time", max_tokens=8)["text_output"][0]
        answer = await gateway.text(model="late")
        assert direct.endswith(answer)
        triton.unload_model("late")
        triton.unload_model(MANAGER)
        await asyncio.to_thread(wait_for, lambda: triton.is_model_ready(MANAGER))

    assert await gateway.text(model="late") == answer


async def test_two_gateways_that_want_more_than_fits_fail_no_request(gateway, server, sdk):
    async with gateway_client(server.grpc_address, max_loaded_models=1) as other:
        await other.wait_for_health()
        await gateway.send("DELETE", f"/v1/admin/models/{DEFAULT_MODEL}")

        async def twice(model):
            return len({await other.text(model=model) for _ in range(2)})

        asked = [twice("seeing"), twice(DEFAULT_MODEL), sdk.embed("words", "red")]
        assert (await asyncio.gather(*asked))[:2] == [1, 1]
