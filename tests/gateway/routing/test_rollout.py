"""Versions in a Triton whose models someone else loads and unloads."""

import asyncio
import shutil

import pytest
from safetensors.numpy import load_file, save_file
from tritonclient.grpc import InferenceServerClient

from despina.convert import write_repository
from despina.protocol.calls import Describe, Embed, GenerationRequest
from despina.protocol.catalogue import Abilities, ModelCard
from despina.protocol.replies import Described
from despina.settings import DecoderSettings
from despina.sources.settings import SourceSettings
from despina.supervisor.triton import Triton
from despina_gateway.routing.router import RequestRouter
from despina_gateway.settings import GatewaySettings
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
def other_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "other"
    return tiny_checkpoint(folder, seed=1, max_position_embeddings=65536)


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
    triton, repository, operator, other_model
):
    address = triton.settings.grpc_address
    old, new = (Direct(triton.settings, "chat", version=version) for version in (1, 2))
    async with gateway_client(address) as first, gateway_client(address) as second:
        before = await first.text(max_tokens=24)
        leaving, staying = [await Stream.begin(first, **ENDLESS) for _ in range(2)]
        add_version(other_model, repository)

        answers = await roll_out_under_load(operator, [first, second])

        after = new.generate("Once upon a time", max_tokens=24)["text"]
        assert before != after == answers[-1] and set(answers) == {before, after}
        assert (await first.get("/v1/models"))["data"][0]["max_model_len"] == 65536
        assert states(operator) == {"1": "UNLOADING", "2": "READY"}
        leaving.response.close()
        await asyncio.to_thread(wait_for, lambda: triton.status("chat").num_running == 1)
        staying.response.close()
        await wait_until_free(operator, "1")
        with pytest.raises(Refused, match="version 1 is not at ready state"):
            old.generate("Once upon a time")

        set_policy(repository / "chat", "specific { versions: 1 }")
        answers = await roll_out_under_load(operator, [first, second])

        assert before == answers[-1] and set(answers) == {before, after}
        assert (await first.get("/v1/models"))["data"][0]["max_model_len"] == 61_000
        await wait_until_free(operator, "2")


def load_side_by_side(operator, repository, name, models, **settings):
    for model in models:
        add_version(model, repository, name, **settings)
    set_policy(repository / name, "all {}")
    operator.load_model(name)


def logprobs_by_version(triton, name, prompt, **options):
    callers = (Direct(triton.settings, name, version=version) for version in (1, 2, ""))
    return [
        each.generate(prompt, max_tokens=4, logprobs=1, **options)["logprobs"] for each in callers
    ]


def test_versions_that_differ_only_in_their_vision_model_each_use_their_own(
    triton, repository, operator, vision_model, tmp_path
):
    other = shutil.copytree(vision_model, tmp_path / "other")
    weights = load_file(other / "model.safetensors")
    turned = {name: -values for name, values in weights.items() if "connector" in name}
    save_file(weights | turned, other / "model.safetensors")
    load_side_by_side(operator, repository, "seeing", [vision_model, other])

    first, second, unnamed = logprobs_by_version(triton, "seeing", asking(noise(8, 8)))

    assert first != second == unnamed


def test_a_decoder_calls_its_own_version_of_the_logits_model_or_runs_it_itself(
    triton, repository, operator, long_model, other_model
):
    load_side_by_side(operator, repository, "caller", [long_model, other_model], runner="bls")
    first, second, unnamed = alone = logprobs_by_version(triton, "caller", "Once")
    assert first != second == unnamed

    operator.load_model("caller_logits")

    assert logprobs_by_version(triton, "caller", "Once") == alone
    [statistics] = operator.get_inference_statistics("caller_logits").model_stats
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
    card = ModelCard(id="chat", ranks=["chat"], abilities=Abilities())
    router = RequestRouter(lambda: card, client, GatewaySettings(), on_described=lambda _: None)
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
