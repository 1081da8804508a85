import asyncio
import os
import re

import pytest

from despina.settings import DecoderSettings
from despina.supervisor.ranks import rank_settings
from despina.supervisor.settings import Scaling
from tests.support.direct import Direct
from tests.support.gateway import Client, gateway_client
from tests.support.server import Server, run_despina
from tests.support.streams import Stream, later_turn_hits, wait_for_decoders
from tests.support.topology import TWO_SOCKETS, made_up_topology

RANKS = ("tiny", "tiny_rank1")


@pytest.mark.parametrize(
    ("size", "numa_bind", "cpus"),
    [
        (1, True, ["0,1,2,3,8,9,10,11"]),
        (3, True, ["0,1,8,9", "4,5,6,7,12,13,14,15", "2,3,10,11"]),
        (4, False, ["0,1,8,9", "2,3,10,11", "4,5,12,13", "6,7,14,15"]),
    ],
)
def test_ranks_get_whole_cores_of_their_own_and_divide_the_pool(tmp_path, size, numa_bind, cpus):
    scaling = Scaling(data_parallel_size=size, numa_bind=numa_bind)
    topology = made_up_topology(tmp_path, *TWO_SOCKETS)

    ranks = rank_settings(DecoderSettings(kv_cache_memory_bytes=1200), scaling, topology)

    assert [rank.cpus for rank in ranks] == cpus
    assert {rank.threads for rank in ranks} == {len(cpus[0].split(",")) // 2}
    assert {rank.kv_cache_memory_bytes for rank in ranks} == {1200 // size}
    assert {rank.packed_cache_size == 0 for rank in ranks} == {numa_bind}


@pytest.mark.parametrize("flag", ["--enable-admin-endpoints", "--max-loaded-models=1"])
def test_loading_on_demand_is_refused_behind_a_proxy(flag):
    result = run_despina("gateway", "--behind-proxy", flag)

    assert result.returncode == 2
    assert "same fixed models" in result.stderr


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = ("--numa-bind", "--enable-admin-endpoints", "--enable-sleep-mode")
    with Server(tiny_model, "-dp", 2, *flags) as server:
        yield server


def test_every_thread_of_a_rank_keeps_to_its_own_cpus(server):
    first, second = (
        {cpu for thread in server.stub(name).threads() for cpu in os.sched_getaffinity(thread.id)}
        for name in RANKS
    )

    assert not first & second


def test_the_ranks_map_one_copy_of_the_weights_and_the_log_has_the_sizes(server):
    first, second = (
        [each.path for each in server.stub(name).memory_maps() if "/packed/" in each.path]
        for name in RANKS
    )

    assert len(first) == 1
    assert first == second
    sizes = r"The weights take ([\d.]+) KB. The KV budget is [\d.]+ .B for each of 2 ranks."
    said = float(re.search(sizes, server.log)[1]) * 1000
    assert said == pytest.approx(os.path.getsize(first[0]), rel=0.05)  # noqa: PTH202


async def test_chats_spread_over_the_ranks_and_keep_to_their_own(server):
    # A gateway of its own has to find the ranks in Triton.
    async with gateway_client(server.grpc_address) as client:
        hits = [hit for topic in range(12) for hit in await later_turn_hits(client, topic, 3)]

        assert all(hits)
        assert [card["id"] for card in (await client.get("/v1/models"))["data"]] == ["tiny"]
        for engine, name in enumerate(RANKS):
            generated = await client.metric("vllm:generation_tokens_total", engine=str(engine))
            assert generated == Direct(server, name).status().totals.generation_tokens > 0


async def test_a_sleep_is_no_failover(server):
    async with Client(server.url) as client:
        stream = await Stream.begin(client, max_tokens=1000, n=16)
        assert (await client.send("POST", "/sleep?level=0")).status == 200

        assert (await stream.outcome()).error.startswith("The model is asleep.")
        refusal = await client.post()
        assert refusal.status == 503
        assert (await refusal.json())["error"]["message"].startswith("The model is asleep.")
        assert await client.metric("despina:failovers_total") == 0
        assert (await client.send("POST", "/wake_up")).status == 200


async def test_replies_outlive_a_ranks_process_and_the_restart_of_triton(server):
    cases = [
        {"prompt": f"Tale {n}", "max_tokens": 1000, "temperature": 1, "seed": n} for n in (0, 1)
    ]
    async with Client(server.url) as client:
        streams = await asyncio.gather(*(Stream.begin(client, **each) for each in cases))

        for name in RANKS:
            server.stub(name).kill()

        for stream, fields in zip(streams, cases, strict=True):
            outcome = await stream.outcome()
            assert outcome.error is None
            assert outcome.texts[0] == await client.text(ignore_eos=True, **fields)
        assert await client.metric("despina:failovers_total") == 2

        assert (await client.send("DELETE", "/v1/admin/models/tiny")).status == 200
        await wait_for_decoders(client, 0)
        assert server.loaded_in_triton() == set()
