"""Runs pipeline stages, replicas and a prefill peer on hosts in separate network namespaces.

    .venv/bin/python -m scripts.checks.network [stages] [replicas] [peer]

It needs root, iproute2 and HAProxy, and uses a tiny hybrid model. Each part must answer as one
process does, also after a host's cable has been pulled.
"""

import asyncio
import secrets
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from scripts.benchmark.contenders import is_healthy
from tests.support.families import write_case
from tests.support.fleet import Fleet
from tests.support.gateway import Client, gateway_command
from tests.support.network import Host, Network
from tests.support.server import Server, wait_for
from tests.support.streams import Outcome, Stream

#: The gateway's default --heartbeat-timeout, and a little for a busy machine.
HEARTBEAT_SECONDS = 6 + 1
SHORT = {"prompt": "Once upon a time, " * 20, "max_tokens": 40, "logprobs": 1}
LONG = {"prompt": "Once", "max_tokens": 400, "logprobs": 1}


def interrupted(url: str, fields: dict, fault: Callable[[], None]) -> tuple[Outcome, float]:
    """Calls `fault` after the first token. Also gives the seconds from then to the stream's end."""

    async def read() -> tuple[Outcome, float]:
        async with Client(url) as client:
            stream = await Stream.begin(client, **fields)
            fault()
            began_at = time.monotonic()
            return await stream.outcome(), time.monotonic() - began_at

    return asyncio.run(read())


def reply(url: str, fields: dict) -> Outcome:
    return interrupted(url, fields, lambda: None)[0]


def counter(url: str, name: str) -> float:
    async def read() -> float:
        async with Client(url) as client:
            return sum(sample.value for sample in await client.metrics() if sample.name == name)

    return asyncio.run(read())


def check(claim: str, holds: object) -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}")
    print(f"ok: {claim}", flush=True)


def launch(cleanup: ExitStack, host: Host, *flags: object) -> Server:
    server = Server(*flags, "--headless", "--triton-host", host.address, wrapper=host.wrapper)
    server.grpc_address = server.grpc_address.replace("127.0.0.1", host.address)
    cleanup.callback(server.launch().close)
    return server


def stages(network: Network, cleanup: ExitStack, model: tuple, alone: str) -> None:
    flags = (*model, "--pipeline-parallel-size", 3, "--nnodes", 3, "--master-addr", network.address)
    flags += ("--pipeline-secret", secrets.token_hex(16))
    hosts = [network.add_host(), network.add_host()]
    nodes = [launch(cleanup, each, *flags, "--node-rank", at) for at, each in enumerate(hosts, 1)]
    first = cleanup.enter_context(Server(*flags))
    check("three stages answer as one process", reply(first.url, SHORT) == reply(alone, SHORT))

    whole = reply(alone, LONG)
    faults = {"unplugged": hosts[1].unplug, "killed": nodes[0].triton.kill}
    for name, fault in faults.items():
        cut, seconds = interrupted(first.url, LONG, fault)
        check(f"a stream fails {seconds:.1f} s after a stage is {name}: {cut.error}", cut.error)
        check("that is within the heartbeat's time", seconds < HEARTBEAT_SECONDS)
        check("all that it gave was right", whole.logprobs[: len(cut.logprobs)] == cut.logprobs)
        hosts[1].plug_in()
        wait_for(lambda: first.post("/v1/completions", prompt="a", max_tokens=1)[0] == 200)
        check("the pipeline comes back, with the same answers", reply(first.url, LONG) == whole)


def replicas(network: Network, cleanup: ExitStack, model: tuple, alone: str) -> None:
    fleet, hosts = cleanup.enter_context(Fleet()), [network.add_host(), network.add_host()]
    for host in hosts:
        fleet.launch(host.address, *model, wrapper=host.wrapper)
    fleet.wait_until_serving()
    _, url = cleanup.enter_context(gateway_command(fleet.address, "--behind-proxy"))
    wait_for(lambda: is_healthy(url))
    check("two replicas answer as one process", reply(url, SHORT) == reply(alone, SHORT))
    # One key keeps to one replica, so one of the two loses the stream.
    for host in hosts:
        check(
            f"a stream is whole though {host.address} is unplugged",
            interrupted(url, LONG, host.unplug)[0] == reply(alone, LONG),
        )
        host.plug_in()
        fleet.wait_until_serving()
    check("one of them failed over", counter(url, "despina:failovers_total") == 1)


def peer(network: Network, cleanup: ExitStack, model: tuple, alone: str) -> None:
    prefill = launch(cleanup, host := network.add_host(), *model)
    flags = ("--prefill-min-tokens", 32, "--prefill-timeout", 5)
    url = cleanup.enter_context(Server(*model, "--prefill-peers", prefill.grpc_address, *flags)).url
    wait_for(lambda: "Despina is ready" in prefill.log)
    check("a prompt from a peer gives the same answer", reply(url, SHORT) == reply(alone, SHORT))
    check("the peer computed it", counter(url, "despina:remote_prefills_total") == 1)
    host.unplug()
    other = SHORT | {"prompt": "Long ago, " * 30}
    check("so does one whose peer is unplugged", reply(url, other) == reply(alone, other))
    fallbacks = counter(url, "despina:remote_prefill_fallbacks_total")
    check("that one was computed locally", fallbacks == 1)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (stages, replicas, peer)}
    with tempfile.TemporaryDirectory() as scratch, Network() as network:
        checkpoint = write_case(Path(scratch, "hybrid"), "lfm3")
        shared = (checkpoint, "--threads", 1, "--spec-method", "none")
        with Server(*shared) as reference:
            for chosen in sys.argv[1:] or parts:
                with ExitStack() as stack:
                    parts[chosen](network, stack, shared, reference.url)
