"""What a second core buys as a replica, and as a prefill peer. Every decoder has one core."""

import os
import random
from contextlib import ExitStack

from despina.clients.bench.settings import BenchSettings
from scripts.benchmark.contenders import is_healthy, run_load
from scripts.benchmark.service import gaps_beside_a_long_prompt, medians
from tests.support.fleet import Fleet
from tests.support.gateway import gateway_command
from tests.support.server import Server, wait_for

_STREAMS_FOR_EACH_REPLICA = 16
_REQUESTS_FOR_EACH_STREAM = 3


def replicas(model: str, rounds: int) -> dict:
    """The proxy, the gateway and the client share the replicas' cores, if there are only two."""
    with ExitStack() as stack:
        urls = {size: _start_fleet(stack, model, size) for size in (1, 2)}

        def once() -> dict:
            one, two = (_throughput(url, size) for size, url in urls.items())
            return {"one replica": one, "two replicas": two, "ratio": two / one}

        return medians(once, rounds)


def split(model: str, rounds: int) -> dict:
    rng = random.Random(0)
    with (
        Server(model, "--headless", *_one_core(1)) as peer,
        Server(model, "--prefill-peers", peer.grpc_address, *_one_core(0)) as server,
    ):

        def gaps(uses_peer: bool) -> dict:
            # Enough for the streams to outlast the prompt.
            num_tokens = 400 if uses_peer else 128
            fields = {"can_use_pd_separation": uses_peer}
            return gaps_beside_a_long_prompt(server.url, rng, 4, num_tokens, fields)

        return {
            name: medians(lambda uses_peer=uses_peer: gaps(uses_peer), rounds)
            for name, uses_peer in {"locally": False, "by the peer": True}.items()
        }


def _one_core(index: int) -> list[object]:
    return ["--threads", 1, "--cpus", sorted(os.sched_getaffinity(0))[index]]


def _start_fleet(stack: ExitStack, model: str, size: int) -> str:
    fleet = stack.enter_context(Fleet())
    for index in range(size):
        fleet.launch(f"127.0.0.{2 + index}", model, *_one_core(index))
    fleet.wait_until_serving()
    _, url = stack.enter_context(gateway_command(fleet.address, "--behind-proxy"))
    wait_for(lambda: is_healthy(url))
    return url


def _throughput(url: str, num_replicas: int) -> float:
    streams = _STREAMS_FOR_EACH_REPLICA * num_replicas
    requests = streams * _REQUESTS_FOR_EACH_STREAM
    settings = BenchSettings(
        url=url, streams=streams, requests=requests, input_tokens=32, output_tokens=32
    )
    return run_load(settings).output_tokens_per_second
