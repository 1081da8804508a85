"""Versions in a Triton whose models someone else loads and unloads."""

import asyncio
import shutil

import pytest
from safetensors.numpy import load_file, save_file
from tritonclient.grpc import InferenceServerClient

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
from tests.support.direct import Direct, Refused
from tests.support.gateway import ENDLESS, gateway_client
from tests.support.pictures import asking, noise
from tests.support.ports import triton_on_free_ports
from tests.support.server import wait_for
from tests.support.streams import Stream
from tests.support.tiny import tiny_checkpoint


def add_version(model, repository, name="chat", **settings):
    decoder = DecoderSettings(threads=1, max_output_tokens=65536, **settings)
    write_repository(str(model), SourceSettings(), repository, name, decoder)


def set_policy(model, policy):
    config = model / "config.pbtxt"
    rest = config.read_text().partition("version_policy")[0]
    config.write_text(f"{rest}version_policy {{ {policy} }}")


@pytest.fixture(scope="module")
def repository(long_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("rollouts")
    add_version(long_model, out, max_model_len=61_000)
    return out


@pytest.fixture(scope="module")
def triton(repository):
    with Triton(repository, triton_on_free_ports(), preload=["chat"]) as triton:
        yield triton
        triton.kill()


@pytest.fixture(scope="module")
def operator(triton):
    with InferenceServerClient(triton.settings.grpc_address) as client:
        yield client


def states(operator, name="chat"):
    index = operator.get_model_repository_index().models
    return {row.version: row.state for row in index if row.name == name}


async def wait_until_free(operator, version):
    await asyncio.to_thread(wait_for, lambda: states(operator)[version] == "UNAVAILABLE")


async def roll_out_under_load(operator, gateways):
    """All that the gateways answered, in turn, until the new version had answered them all."""
    loading, answers = asyncio.create_task(asyncio.to_thread(operator.load_model, "chat")), []
    is_over = False
    while not is_over:
        is_over = loading.done()
        answers += await asyncio.gather(*(each.text(max_tokens=24) for each in gateways * 2))
    await loading
    return answers


async def test_a_rollout_and_its_undoing_fail_no_request_and_mix_no_reply(
    triton, repository, operator, tmp_path
):
    address = triton.settings.grpc_address
    old, new = (Direct(triton.settings, "chat", version=version) for version in (1, 2))
    other = tiny_checkpoint(tmp_path / "other", seed=1, max_position_embeddings=65536)
    async with gateway_client(address) as first, gateway_client(address) as second:
        before = await first.text(max_tokens=24)
        left = await Stream.begin(first, **ENDLESS)
        add_version(other, repository)

        answers = await roll_out_under_load(operator, [first, second])

        after = new.generate("Once upon a time", max_tokens=24)["text"]
        assert before != after == answers[-1] and set(answers) == {before, after}
        assert (await first.get("/v1/models"))["data"][0]["max_model_len"] == 65536
        assert states(operator) == {"1": "UNLOADING", "2": "READY"}
        left.response.close()
        await wait_until_free(operator, "1")
        with pytest.raises(Refused, match="version 1 is not at ready state"):
            old.generate("Once upon a time")

        set_policy(repository / "chat", "specific { versions: 1 }")
        answers = await roll_out_under_load(operator, [first, second])

        assert before == answers[-1] and set(answers) == {before, after}
        assert (await first.get("/v1/models"))["data"][0]["max_model_len"] == 61_000
        await wait_until_free(operator, "2")


def test_two_versions_serve_side_by_side_each_with_its_own_vision_model(
    triton, repository, operator, vision_model, tmp_path
):
    other = shutil.copytree(vision_model, tmp_path / "other")
    weights = load_file(other / "model.safetensors")
    turned = {name: -values for name, values in weights.items() if "connector" in name}
    save_file(weights | turned, other / "model.safetensors")
    for model in (vision_model, other):
        add_version(model, repository, "seeing", mm_processor_cache_gb=0)
    set_policy(repository / "seeing", "all {}")
    operator.load_model("seeing")

    def ask(version, salt):
        direct = Direct(triton.settings, "seeing", version=version)
        reply = direct.generate(asking(noise(8, 8)), max_tokens=4, logprobs=1, cache_salt=salt)
        return reply["logprobs"]

    without_companion = [ask(version, "a") for version in (1, 2, "")]
    assert without_companion[0] != without_companion[1] == without_companion[2]

    operator.load_model("seeing_vision")
    assert [ask(version, "b") for version in (1, 2, "")] == without_companion
    [statistics] = operator.get_inference_statistics("seeing_vision").model_stats
    assert statistics.version == "2" and statistics.inference_count


def test_a_version_without_its_graph_is_refused_and_the_old_one_serves_on(
    triton, repository, operator
):
    shutil.copytree(repository / "chat/1", repository / "chat/3")
    set_policy(repository / "chat", "specific { versions: 3 }")

    with pytest.raises(Exception, match="needs version 3 of chat_logits"):
        operator.load_model("chat")
    assert Direct(triton.settings, "chat").generate("Once", max_tokens=1)["ids"]


async def test_an_unloaded_decoder_is_freed_and_every_call_says_that_it_is_not_loaded(
    triton, operator
):
    client = TritonClient(triton.settings.grpc_address)
    entry = CatalogueEntry(id="chat", triton_name="chat")
    router = RequestRouter(entry, client, GatewaySettings(), on_described=lambda _: None)
    endless = GenerationRequest(prompt="Once", options=ENDLESS)
    running = await router.seat(endless, "", 0, None)
    await running.inbox.get()

    operator.unload_model("chat")
    wait_for(lambda: states(operator)["1"] == "UNLOADING")
    late = [await router.seat(endless, "", 0, None) for _ in range(200)]

    for seat in late:
        with pytest.raises(wire.Moved):
            await seat.inbox.get()
    with pytest.raises(wire.NotLoaded):
        await router.seat(endless, "", 0, None)
    with pytest.raises(wire.NotLoaded):
        await client.ask("chat", Describe(), Described)
    with pytest.raises(wire.NotLoaded):
        await router.embed(Embed(inputs=["Once"]))
    running.inbox.discard_unread()
    assert (await running.inbox.get()).type == "delta"
    router.release(running)
    await wait_until_free(operator, "1")
    await client.close()
