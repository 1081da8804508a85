import asyncio
import json
import socket
import subprocess
from collections import Counter
from contextlib import ExitStack
from functools import partial

import aiohttp
import pytest
from yarl import URL

from tests.support.gateway import ENDLESS, Client, completion, running_gateway
from tests.support.ports import free_ports
from tests.support.server import DESPINA


def endless_request(**fields):
    body = json.dumps(completion(stream=True, **ENDLESS, **fields)).encode()
    return (
        f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n".encode()
        + body
    )


async def test_a_reader_that_stalls_is_dropped_and_holds_up_nobody(narrow_server, narrow, tmp_path):
    expected = await narrow.text(max_tokens=64)
    path = str(tmp_path / "api.sock")
    timing = {"stalled_reader_timeout": 0.5, "sse_keepalive_interval": 0.05}
    async with (
        running_gateway(narrow_server.grpc_address, uds=path, **timing),
        Client("http://localhost", connector=aiohttp.UnixConnector(path)) as client,
    ):
        aborts = partial(client.metric, "vllm:request_success_total", finished_reason="abort")
        before = await aborts()
        with socket.socket(socket.AF_UNIX) as reader:
            reader.connect(path)
            reader.sendall(endless_request(logprobs=20))
            await client.wait_for_status(num_running=1)

            assert await client.text(max_tokens=64) == expected
            await client.wait_for_status(queue_depth=0, kv_blocks_used=0)
            assert await aborts() == before + 1


async def test_a_stalled_reader_is_dropped_long_before_any_buffer_is_full(gateway, narrow):
    # These wait in the queue, so all that they are ever sent is their headers.
    running = [await narrow.stream(**ENDLESS) for _ in range(2)]
    async with gateway(stalled_reader_timeout=2) as client:
        reading = await client.stream()
        with socket.create_connection(("127.0.0.1", URL(client.url).port)) as stalled:
            stalled.sendall(endless_request())
            await narrow.wait_for_status(num_waiting=2)
            await narrow.wait_for_status(num_waiting=1)
        for stream in running:
            stream.close()
        assert b"[DONE]" in await reading.read()


@pytest.mark.parametrize(
    ("sent", "timeout"),
    [
        (b"", "stalled_reader_timeout"),
        (b"GET /load HTTP/1.1\r\nHo", "stalled_reader_timeout"),
        (b"GET /load HTTP/1.1\r\nHost: x\r\n\r\n", "keep_alive_timeout"),
    ],
)
async def test_an_idle_connection_is_closed(gateway, sent, timeout):
    async with gateway(**{timeout: 0.5}) as client, asyncio.timeout(30):
        reader, writer = await asyncio.open_connection("127.0.0.1", URL(client.url).port)
        writer.write(sent)
        assert (b"200 OK" in await reader.read()) == sent.endswith(b"\r\n\r\n")
        writer.close()


@pytest.mark.parametrize("limits", ["128:128", "128:1024"], ids=["hard", "soft"])
async def test_more_clients_than_open_files_are_all_answered(
    narrow_server, narrow, limits, tmp_path
):
    (port,) = free_ports(1)
    command = [DESPINA, "gateway", "--triton-url", narrow_server.grpc_address, "--port", str(port)]
    with ExitStack() as held:
        process = subprocess.Popen(
            ["prlimit", f"--nofile={limits}", *command],
            stderr=held.enter_context((tmp_path / "log").open("w")),
        )
        held.enter_context(process)
        held.callback(process.terminate)
        connector = aiohttp.TCPConnector(limit=0)
        async with Client(f"http://127.0.0.1:{port}", connector=connector) as client:
            async with Client(client.url) as probe:
                await probe.wait_for_health()
            for _ in range(70):
                held.enter_context(socket.create_connection(("127.0.0.1", port)))
            async with asyncio.timeout(50):
                responses = await asyncio.gather(*(client.post(max_tokens=1) for _ in range(200)))

    statuses = Counter(response.status for response in responses)
    assert statuses[200] and statuses[200] + statuses[429] == 200
    assert "Traceback" not in (tmp_path / "log").read_text()
