"""A gateway in front of a user's own Triton, which comes and goes."""

import asyncio

import psutil

from despina.convert import prepare
from despina.sources.settings import SourceSettings
from despina.supervisor.triton import Triton
from despina_gateway.triton import manager
from tests.support.gateway import gateway_client, last_event
from tests.support.ports import triton_on_free_ports


async def test_the_gateway_follows_triton_through_a_start_a_freeze_and_a_restart(long_model):
    repository, ports = (
        prepare(str(long_model), SourceSettings()).repository,
        triton_on_free_ports(),
    )
    async with gateway_client(ports.grpc_address, heartbeat_timeout=2) as client:
        assert (await client.send("GET", "/health")).status == 503
        assert (await client.post()).status == 503
        assert (await client.get("/v1/models"))["data"] == []

        with Triton(repository, ports, preload=["long"]) as triton:
            await client.wait_for_health()
            answer = await client.text(model="long")

            stream = await client.stream(max_tokens=4096, ignore_eos=True, n=32)
            for stub in psutil.Process(triton.child.process.pid).children():
                stub.suspend()
            ending, health = await asyncio.gather(last_event(stream), client.send("GET", "/health"))
            assert "stopped responding" in ending["error"]["message"]
            assert health.status == 503
            triton.kill()
        assert not (await client.get("/v1/status"))["healthy"]

        with Triton(repository, ports, preload=["long"]) as triton:
            await client.wait_for_health()
            assert await client.text() == answer
            triton.kill()


async def test_a_decoder_of_another_protocol_version_is_not_served(gateway, monkeypatch, caplog):
    monkeypatch.setattr(manager, "PROTOCOL_VERSION", 0)

    async with gateway() as client:
        assert (await client.post()).status == 503
        assert (await client.send("GET", "/health")).status == 503

    assert "Run the same release" in caplog.text


async def test_the_first_requests_all_find_the_model(gateway):
    async with gateway() as client:
        assert len(set(await asyncio.gather(*(client.text(model="long") for _ in range(5))))) == 1
