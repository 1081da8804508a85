"""Several models on one server, with room for two."""

import asyncio
import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from despina.protocol.catalogue import TRUSTED_SECONDS
from tests.support.gateway import ENDLESS, Client, eventually
from tests.support.server import Server
from tests.support.tiny import tiny_checkpoint

LONG = "team/long"


def tiny_adapter(folder):
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    rng, module = np.random.default_rng(0), "base_model.model.model.layers.0.self_attn.o_proj"
    weights = {
        f"{module}.lora_A.weight": rng.standard_normal((4, 128), np.float32),
        f"{module}.lora_B.weight": rng.standard_normal((128, 4), np.float32),
    }
    save_file(weights, folder / "adapter_model.safetensors")
    return folder


@pytest.fixture(scope="module")
def fleet_server(long_model, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    adapters = {"pirate": str(tiny_adapter(folder / "pirate"))}
    models = [
        {"id": LONG, "path": str(long_model), "max_output_tokens": 65536},
        {"id": "gpt2", "path": str(tiny_checkpoint(folder / "gpt2", "gpt2")), "eager": False},
        {"id": "tuned", "path": str(tiny_model), "eager": False, "lora_modules": adapters},
        {"id": "broken", "path": str(tiny_model), "eager": False, "kv_cache_memory_bytes": 1},
    ]
    (folder / "models.json").write_text(json.dumps({"models": models}))
    flags = ("--max-loaded-models", 2, "--enable-admin-endpoints", "--threads", 1)
    with Server("--models-config", folder / "models.json", *flags) as server:
        yield server


@pytest.fixture
async def fleet(fleet_server):
    async with Client(fleet_server.url) as client:
        await client.wait_for_status(queue_depth=0)
        yield client


async def rows(client):
    return {row["id"]: row for row in (await client.get("/v1/admin/models"))["data"]}


async def loaded(client):
    return {name for name, row in (await rows(client)).items() if row["loaded"]}


def loaded_in_triton(server):
    return server.loaded_in_triton()


async def test_models_and_adapters_are_listed_without_being_loaded(fleet):
    before = await loaded(fleet)

    cards = (await fleet.get("/v1/models"))["data"]

    assert [card["id"] for card in cards] == [LONG, "gpt2", "tuned", "pirate", "broken"]
    assert (await fleet.get("/v1/models/pirate"))["parent"] == "tuned"
    assert await fleet.get(f"/v1/models/{LONG}") == cards[0]
    assert await loaded(fleet) == before
    assert [row["is_default"] for row in (await rows(fleet)).values()] == [True, *[False] * 3]


async def test_a_lazy_model_is_loaded_once_however_many_wait(fleet, fleet_server):
    await fleet.send("DELETE", "/v1/admin/models/gpt2")
    loads = fleet_server.log.count("'gpt2' is loaded")

    first = asyncio.create_task(fleet.text(model="gpt2"))
    others = asyncio.gather(*(fleet.text(model="gpt2") for _ in range(8)))
    await asyncio.sleep(0.1)
    first.cancel()

    assert len(set(await others)) == 1
    assert fleet_server.log.count("'gpt2' is loaded") == loads + 1


async def test_the_least_recently_used_idle_model_makes_room(fleet, fleet_server):
    # The model in flight is the least recently used one, and must be passed over.
    stream = await fleet.stream(**ENDLESS)
    answer = await fleet.text(model="gpt2")

    await fleet.text(model="tuned")
    assert await loaded(fleet) == {LONG, "tuned"}
    assert {name.removesuffix("_logits") for name in loaded_in_triton(fleet_server)} == {
        "team_long",
        "tuned",
    }
    assert (await fleet.send("DELETE", f"/v1/admin/models/{LONG}")).status == 409

    stream.close()
    await fleet.wait_for_status(queue_depth=0)
    await fleet.text(model="tuned")
    assert await fleet.text(model="gpt2") == answer
    assert await loaded(fleet) == {"tuned", "gpt2"}


async def test_an_adapter_is_chosen_by_the_models_name(fleet):
    reply = await fleet.complete(model="pirate")

    assert reply["model"] == "pirate"
    assert reply["choices"][0]["text"] == await fleet.text(model="tuned", lora_name="pirate")
    assert reply["choices"][0]["text"] != await fleet.text(model="tuned")


async def test_an_adapter_cannot_unload_its_model(fleet):
    await fleet.text(model="tuned")

    assert (await fleet.send("DELETE", "/v1/admin/models/pirate")).status == 400
    assert "tuned" in await loaded(fleet)


async def test_a_model_waits_for_room_only_within_its_requests_time(fleet):
    streams = [await fleet.stream(**ENDLESS), await fleet.stream(model="tuned", n=64, **ENDLESS)]

    response = await fleet.post(model="gpt2", timeout_ms=100)

    assert (await response.json())["error"]["code"] == "timeout"
    for stream in streams:
        stream.close()
    await fleet.wait_for_status(queue_depth=0)
    assert await loaded(fleet) == {LONG, "tuned"}


async def test_a_model_gets_its_turn_though_the_others_are_never_idle(fleet):
    endless = await fleet.stream(**ENDLESS)
    streams = [await fleet.stream(model="tuned", n=64, **ENDLESS)]
    await asyncio.sleep(TRUSTED_SECONDS)  # The manager hears of a model's requests this often.
    (await fleet.stream(**ENDLESS)).close()  # So `tuned` was asked for longer ago.

    async def arrive(model, num_in_flight):
        async def has_arrived():
            return (await rows(fleet))[model]["requests_in_flight"] == num_in_flight

        request = asyncio.create_task(fleet.text(model=model))
        await eventually(has_arrived)
        await fleet.get("/v1/status")  # By now the loader has had its own answer from Triton.
        return request

    newcomer, latecomer = await arrive("gpt2", 1), await arrive("tuned", 2)
    streams[0].close()

    assert await newcomer and await latecomer
    assert await loaded(fleet) == {LONG, "tuned"}
    endless.close()


async def test_a_loaded_model_serves_on_while_its_manager_is_frozen(fleet, fleet_server):
    answer, supervisor = await fleet.text(model="tuned"), fleet_server.processes[0]
    supervisor.suspend()
    try:
        await asyncio.sleep(TRUSTED_SECONDS)
        assert await fleet.text(model="tuned") == answer
    finally:
        supervisor.resume()


async def test_a_broken_model_says_why_and_stops_no_other(fleet, fleet_server):
    await fleet.text(model="tuned")

    response = await fleet.post(model="broken")

    assert response.status == 503
    assert "--kv-cache-memory-bytes" in (await response.json())["error"]["message"]
    assert (await rows(fleet))["broken"]["problem"]
    assert "broken_logits" not in loaded_in_triton(fleet_server)
    assert (await fleet.send("GET", "/health")).status == 200
    assert await fleet.text(model="tuned")


async def test_an_operator_loads_and_unloads_by_an_id_with_a_slash(fleet, fleet_server):
    assert (await fleet.send("POST", f"/v1/admin/models/{LONG}/load")).status == 200
    assert LONG in await loaded(fleet)
    # Cancels that race the end of their replies must not keep Triton from unloading.
    for _ in range(20):
        (await fleet.stream(max_tokens=2)).close()

    async def is_unloaded():
        return (await fleet.send("DELETE", f"/v1/admin/models/{LONG}")).status == 200

    await eventually(is_unloaded)
    assert "team_long" not in loaded_in_triton(fleet_server)
    assert (await rows(fleet))[LONG]["last_request_at"] > 0
    assert (await fleet.send("GET", "/health")).status == 200
    assert (await fleet.send("POST", "/v1/admin/models/absent/load")).status == 404
