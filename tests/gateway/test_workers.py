import asyncio

import psutil
import pytest

from tests.support.gateway import ENDLESS, Client, gateway_command, last_event
from tests.support.server import is_alive, wait_for


def workers_of(process):
    children = psutil.Process(process.pid).children
    wait_for(lambda: sum("despina_gateway" in child.cmdline() for child in children()) == 2)
    return children()


@pytest.fixture
async def pair(narrow_server, narrow):
    """A gateway of two processes, and for each a client whose one connection ends there."""
    flags = ("--api-server-count", 2, "--allowed-origins", "https://app.example")
    with gateway_command(narrow_server.grpc_address, *flags) as (process, url):
        workers = workers_of(process)
        async with Client(url) as first, Client(url) as second:
            for client, other in zip((first, second), reversed(workers), strict=True):
                other.suspend()
                await client.wait_for_health()
                other.resume()
            yield process, first, second


async def test_two_processes_act_as_one_gateway(pair):
    process, first, second = pair

    before = await first.metric("vllm:request_success_total")
    assert await first.text() == await second.text()
    for client in (first, second):
        assert await client.metric("vllm:request_success_total") == before + 2
        assert await client.metric("http_requests_total", handler="/v1/completions") == 2

    session = await (await second.send("POST", "/v1/sessions")).json()
    stream = await second.stream(headers={"X-Session-Id": "mine"})
    assert (await last_event(stream))["choices"][0]["finish_reason"] == "length"
    assert (await first.get("/v1/status"))["active_sessions"] == 2
    assert (await first.send("DELETE", f"/v1/sessions/{session['id']}")).status == 200

    rebound = f"evil.example:{first.url.rpartition(':')[2]}"
    for client in (first, second):
        for origin, status in ((f"http://{rebound}", 403), ("https://app.example", 200)):
            headers = {"Host": rebound, "Origin": origin, "X-Request-Id": "r1"}
            response = await client.send("POST", "/v1/sessions", headers=headers)
            assert (response.status, response.headers["Request-Id"]) == (status, "r1")
        assert response.headers.getall("Access-Control-Allow-Origin") == [origin]
    assert await first.metric("http_requests_total", handler="/v1/sessions") == 5

    body = {"input": "Hello", "max_output_tokens": 16}
    stored = await (await first.send("POST", "/v1/responses", json=body)).json()
    body["previous_response_id"] = stored["id"]
    assert (await second.send("POST", "/v1/responses", json=body)).status == 200

    (await second.stream(headers={"X-Session-Id": "mine"}, **ENDLESS)).close()
    await first.wait_for_status(queue_depth=0)

    workers = workers_of(process)
    process.terminate()
    assert await asyncio.to_thread(process.wait) == 0
    assert not any(map(is_alive, workers))


def test_one_dead_process_stops_the_gateway_so_that_it_is_restarted(narrow_server):
    with gateway_command(narrow_server.grpc_address, "--api-server-count", 2) as (process, _):
        workers = workers_of(process)

        workers[0].kill()

        assert process.wait() == 1
        assert not any(map(is_alive, workers))
