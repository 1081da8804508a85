"""Two replicas behind HAProxy. A test that kills a Triton leaves it to its launcher to restart."""

import asyncio
import signal
from contextlib import closing
from http.client import HTTPConnection

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.direct import Direct
from tests.support.fleet import Fleet
from tests.support.gateway import ENDLESS, Client, eventually, gateway_client
from tests.support.streams import Stream, later_turn_hits, running_by_engine, wait_for_decoders
from tests.support.tiny import tiny_checkpoint

FLAGS = (
    *("--served-model-name", "long", "--threads", 1, "--max-output-tokens", 65536),
    *("--kv-cache-memory-bytes", "128MiB", "--max-restarts", 100),
)
FIRST, SECOND = "127.0.0.2", "127.0.0.3"


@pytest.fixture(scope="module")
def fleet(long_model):
    with Fleet() as fleet:
        for host in (FIRST, SECOND):
            fleet.launch(host, long_model, *FLAGS)
        fleet.wait_until_serving()
        yield fleet


@pytest.fixture
async def client(fleet):
    async with gateway_client(fleet.address, behind_proxy=True) as client:
        await wait_for_both(fleet, client)
        await client.wait_for_status(queue_depth=0, kv_blocks_used=0)
        yield client


async def wait_for_both(fleet, client):
    await wait_for_decoders(client, 2)
    await asyncio.to_thread(fleet.wait_until_serving)


async def status_of(replica):
    return await asyncio.to_thread(Direct(replica, "long").status)


async def busy_replica(fleet):
    [busy] = [each for each in fleet.replicas.values() if (await status_of(each)).num_running]
    return busy


async def num_failovers(client):
    return await client.metric("despina:failovers_total")


def case(number):
    """Sampled, with drafts and two choices for some."""
    options = {"temperature": 1, "seed": number} if number % 4 else {"temperature": 0}
    return {"prompt": f"Tale {number}", "logprobs": 0, "n": 1 + number % 2, **options}


async def answers(client, cases):
    streams = [await Stream.begin(client, **fields) for fields in cases]
    return [await stream.outcome() for stream in streams]


async def test_later_turns_find_their_prefix_cached_while_both_replicas_work(fleet, client):
    async def chats(person):
        return [hit for n in range(4) for hit in await later_turn_hits(client, (person, n))]

    hits = [hit for own in await asyncio.gather(*map(chats, range(8))) for hit in own]

    assert sum(hits) >= 0.9 * len(hits) > 80
    for replica in fleet.replicas.values():
        assert (await status_of(replica)).totals.generation_tokens


async def test_the_proxy_counts_each_request_and_a_client_that_leaves_is_cancelled(fleet, client):
    streams = [await Stream.begin(client, **ENDLESS) for _ in range(12)]

    # They have one key, so only the bound on load can have parted them.
    assert sorted((await running_by_engine(client)).values()) in ([1, 11], [2, 10])
    assert (await client.get("/v1/status"))["num_running"] == 12

    async def queue_depth(host):
        async with Client(f"http://{host}:{fleet.health_port}") as replica:
            return await replica.metric("despina_queue_depth")

    async def autoscaler_sees_them():
        return await queue_depth(FIRST) + await queue_depth(SECOND) == 12

    await eventually(autoscaler_sees_them)
    for stream in streams:
        stream.response.close()
    await client.wait_for_status(queue_depth=0, kv_blocks_used=0)


async def test_a_session_is_kept_on_one_replica_and_dropped_there(client):
    for number in range(6):
        await client.complete({"X-Session-Id": "mine"}, prompt=f"Topic {number}. " * 4)
    assert await client.metric("despina:sessions") == 1

    assert (await client.send("DELETE", "/v1/sessions/mine")).status == 200
    assert await client.metric("despina:sessions") == 0


async def test_models_cannot_be_unloaded_through_the_proxy(fleet, client):
    async with grpc.aio.insecure_channel(fleet.address, [("grpc.enable_http_proxy", 0)]) as channel:
        unload = service_pb2_grpc.GRPCInferenceServiceStub(channel).RepositoryModelUnload
        with pytest.raises(grpc.aio.AioRpcError) as refusal:
            await unload(service_pb2.RepositoryModelUnloadRequest(model_name="long"))

    assert refusal.value.code() is grpc.StatusCode.PERMISSION_DENIED


async def test_killing_a_replica_under_load_fails_no_request_and_changes_no_answer(fleet, client):
    cases = [case(number) | {"max_tokens": 300} for number in range(8)]
    # These have no seed, so a replay agrees only if it is given the one that was drawn.
    unseeded = [{"prompt": f"Any {n}", "max_tokens": 300, "temperature": 1} for n in range(4)]
    streams = await asyncio.gather(*(Stream.begin(client, **each) for each in cases + unseeded))
    loads = [((await status_of(each)).num_running, each.triton) for each in fleet.replicas.values()]

    max(loads, key=lambda load: load[0])[1].kill()
    newcomers = await asyncio.gather(
        *(client.post(prompt=f"New {number}") for number in range(6)),
        *(client.send("POST", "/tokenize", json={"prompt": "New"}) for _ in range(2)),
        client.send("GET", "/health"),
    )
    outcomes = [await stream.outcome() for stream in streams]

    assert [await each.text() for each in newcomers if each.status != 200] == []
    assert {outcome.error for outcome in outcomes} == {None}
    assert await num_failovers(client) >= 3
    assert outcomes[: len(cases)] == await answers(client, cases)


async def test_a_request_that_kills_its_decoders_is_given_up(fleet, client):
    poison = await Stream.begin(client, **ENDLESS)
    first = await busy_replica(fleet)
    [second] = [each for each in fleet.replicas.values() if each is not first]

    async def has_moved():
        return (await status_of(second)).num_running

    first.triton.kill()
    await eventually(has_moved)
    second.triton.kill()

    assert "--max-failovers 1" in (await poison.outcome()).error
    assert await num_failovers(client) == 1


async def test_a_reply_outlives_the_proxy(fleet, client):
    fields = case(1) | {"max_tokens": 600}
    stream = await Stream.begin(client, **fields)

    fleet.proxy.kill()
    await client.wait_for_health(503)
    fleet.start_proxy()

    assert [await stream.outcome()] == await answers(client, [fields])
    assert await num_failovers(client) == 1


async def test_a_rolling_restart_loses_nothing(fleet, client, long_model):
    cases = [case(number) | {"max_tokens": 40} for number in range(6)]
    expected = await answers(client, cases)
    has_rolled = asyncio.Event()

    async def keep_asking():
        num_rounds = 0
        while not has_rolled.is_set():
            assert await answers(client, cases) == expected
            num_rounds += 1
            await asyncio.sleep(0.2)
        return num_rounds

    async def roll():
        for host in (FIRST, SECOND):
            assert await asyncio.to_thread(fleet.replicas[host].stop) == 0
            fleet.launch(host, long_model, *FLAGS)
            await wait_for_both(fleet, client)
        has_rolled.set()

    num_rounds, _ = await asyncio.gather(keep_asking(), roll())

    assert num_rounds > 2
    assert await num_failovers(client) == 0


async def test_a_frozen_replica_is_left_and_a_differing_replay_is_an_error(fleet, tmp_path):
    """It and the next come last, since they give the replicas other weights."""
    fleet.replicas[SECOND].close()
    fleet.launch(SECOND, tiny_checkpoint(tmp_path, seed=1, max_position_embeddings=65536), *FLAGS)
    async with gateway_client(fleet.address, behind_proxy=True, heartbeat_timeout=2) as client:
        await wait_for_both(fleet, client)
        stream = await Stream.begin(client, **ENDLESS)

        (await busy_replica(fleet)).stub("long").send_signal(signal.SIGSTOP)

        assert "different answer" in (await stream.outcome()).error

        async def is_taken_out():
            return await fleet.num_serving() == 1

        await eventually(is_taken_out)
        await client.wait_for_status(healthy=True, queue_depth=0)


async def test_the_gateway_follows_replicas_to_another_model(fleet, tiny_model):
    async with gateway_client(fleet.address, behind_proxy=True) as client:
        await client.wait_for_status(loaded_models=["long"])
        fleet.replicas.pop(SECOND).close()
        fleet.replicas[FIRST].close()
        fleet.launch(FIRST, tiny_model, "--threads", 1)

        await client.wait_for_status(healthy=True, loaded_models=["tiny"])


def test_a_web_page_may_not_call_the_proxy(fleet):
    with closing(HTTPConnection(fleet.address)) as page:
        call = "/inference.GRPCInferenceService/ServerLive"
        page.request("POST", call, bytes(5), {"Origin": "http://other.example"})
        assert page.getresponse().status == 403
