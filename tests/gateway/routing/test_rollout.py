"""Gateways in front of a Triton whose models someone else loads and unloads."""

import asyncio
import shutil

import pytest

from despina.convert import write_repository
from despina.protocol.calls import Describe, Embed, GenerationRequest
from despina.protocol.replies import Described
from despina.settings import DecoderSettings
from despina.sources.settings import SourceSettings
from despina.supervisor.triton import Triton
from despina_gateway.routing.router import RequestRouter
from despina_gateway.settings import CatalogueEntry, GatewaySettings
from despina_gateway.triton import wire
from despina_gateway.triton.client import TritonClient
from despina_gateway.triton.embedding import EmbedStream
from tests.support.gateway import ENDLESS, eventually, gateway_client
from tests.support.ports import triton_on_free_ports
from tests.support.streams import Stream


@pytest.fixture(scope="module")
def repository(long_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("rollouts")
    settings = DecoderSettings(threads=1, max_output_tokens=65536, kv_cache_memory_bytes=2**27)
    write_repository(str(long_model), SourceSettings(), out, "chat", settings)
    return out


@pytest.fixture(scope="module")
def triton(repository):
    with Triton(repository, triton_on_free_ports(), preload=["chat"]) as triton:
        yield triton
        triton.kill()


@pytest.fixture
async def operator(triton):
    client = TritonClient(triton.settings.grpc_address)
    yield client
    await client.close()


async def wait_until_free(triton, version):
    async def is_free():
        index = await asyncio.to_thread(triton._post, "/v2/repository/index", {}, 60)
        row = next(r for r in index if (r["name"], r.get("version")) == ("chat", str(version)))
        return row["state"] == "UNAVAILABLE"

    await eventually(is_free)


async def test_a_replaced_decoder_finishes_its_requests_and_is_then_free(
    triton, repository, operator
):
    address = triton.settings.grpc_address
    async with gateway_client(address) as first, gateway_client(address) as second:
        answer = await first.text()
        left = await Stream.begin(first, **ENDLESS)
        for name in ("chat_logits", "chat"):
            shutil.copytree(repository / name / "1", repository / name / "2")
        manifest = repository / "chat/2/despina.json"
        manifest.write_text(manifest.read_text().replace(": 65536", ": 60500"))
        loading = asyncio.ensure_future(operator.load("chat"))

        while not loading.done():
            assert await asyncio.gather(first.text(), second.text()) == [answer, answer]
        assert await asyncio.gather(first.text(), second.text()) == [answer, answer]

        assert (await first.get("/v1/models"))["data"][0]["max_model_len"] == 60500
        left.response.close()
        await wait_until_free(triton, 1)


async def test_an_unloaded_decoder_is_freed_and_every_call_says_that_it_is_not_loaded(
    triton, operator
):
    entry = CatalogueEntry(id="chat", triton_name="chat")
    router = RequestRouter(entry, operator, GatewaySettings(), on_described=lambda _: None)
    endless = GenerationRequest(prompt="Once", options=ENDLESS)
    running = await router.seat(endless, "", 0, None)
    await running.inbox.get()

    unloading = asyncio.ensure_future(operator.unload("chat"))
    await eventually(lambda: is_unloading(operator))
    late = [await router.seat(endless, "", 0, None) for _ in range(200)]

    for seat in late:
        with pytest.raises(wire.Moved):
            await seat.inbox.get()
    with pytest.raises(wire.NotLoaded):
        await router.seat(endless, "", 0, None)
    with pytest.raises(wire.NotLoaded):
        await operator.ask("chat", Describe(), Described)
    with pytest.raises(wire.NotLoaded):
        await EmbedStream(operator, "chat", 30).run(Embed(id="1", inputs=["Once"]))
    running.inbox.discard_unread()
    assert (await running.inbox.get()).type == "delta"
    router.release(running)
    await unloading


async def is_unloading(operator):
    return "UNLOADING" in (await operator.model_states()).values()
