import asyncio
import os

import aiohttp
import psutil
import pytest

from tests.support.gateway import ENDLESS, Client, eventually, gateway_command, last_event
from tests.support.server import is_alive


@pytest.fixture
async def pair(narrow_server, narrow):
    """A gateway of two processes, and for each a client whose one connection ends there."""
    with gateway_command(narrow_server.grpc_address, "--api-server-count", 2) as (process, url):
        parent, clients = psutil.Process(process.pid), {}

        async def has_reached_both():
            client = Client(url, connector=aiohttp.TCPConnector(limit=1))
            await client.wait_for_health()
            worker = _far_end(parent, newer_than=clients)
            if clients.setdefault(worker, client) is not client:
                await client.http.close()
            return len(clients) == 2

        await eventually(has_reached_both)
        first, second = (clients[worker] for worker in sorted(clients, key=lambda w: w.pid))
        async with first, second:
            yield process, first, second


def _far_end(parent, newer_than):
    """The worker that holds one more of our connections than is accounted for."""
    ours = {c.laddr for c in psutil.Process(os.getpid()).net_connections("tcp")}
    for worker in parent.children():
        if sum(c.raddr in ours for c in worker.net_connections("tcp")) > (worker in newer_than):
            return worker
    raise AssertionError("No worker has the connection.")


async def test_two_processes_act_as_one_gateway(pair):
    process, first, second = pair

    assert await first.text() == await second.text()
    for client in (first, second):
        assert await client.metric("vllm:request_success_total") == 2

    session = await (await second.send("POST", "/v1/sessions")).json()
    stream = await second.stream(headers={"X-Session-Id": "mine"})
    assert (await last_event(stream))["choices"][0]["finish_reason"] == "length"
    assert (await first.get("/v1/status"))["active_sessions"] == 2
    assert (await first.send("DELETE", f"/v1/sessions/{session['id']}")).status == 200

    body = {"input": "Hello", "max_output_tokens": 16}
    stored = await (await first.send("POST", "/v1/responses", json=body)).json()
    body["previous_response_id"] = stored["id"]
    assert (await second.send("POST", "/v1/responses", json=body)).status == 200

    (await second.stream(headers={"X-Session-Id": "mine"}, **ENDLESS)).close()
    await first.wait_for_status(queue_depth=0)

    workers = psutil.Process(process.pid).children()
    process.terminate()
    assert await asyncio.to_thread(process.wait) == 0
    assert not any(map(is_alive, workers))


async def test_one_dead_process_stops_the_gateway_so_that_it_is_restarted(pair):
    process, _, _ = pair
    workers = psutil.Process(process.pid).children()

    workers[0].kill()

    assert await asyncio.to_thread(process.wait) == 1
    assert not any(map(is_alive, workers))
