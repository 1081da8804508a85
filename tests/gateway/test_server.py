import asyncio
import socket

import pytest
from yarl import URL

from tests.support.gateway import (
    ENDLESS,
    Client,
    gateway_command,
    last_event,
)


async def test_a_malformed_request_is_refused_and_its_bytes_stay_out_of_the_log(gateway, caplog):
    async with gateway() as client:
        response = await client.post({"Authorization": "Bearer hush" + "x" * 10_000})

    assert response.status == 400
    assert "hush" not in caplog.text


async def test_sigterm_lets_a_request_finish_and_takes_no_new_one(narrow_server, narrow):
    # With the batch full, the request is sure to be unfinished when the signal comes.
    running = [await narrow.stream(**ENDLESS) for _ in range(2)]
    with gateway_command(narrow_server.grpc_address) as (process, url):
        async with Client(url) as client:
            await client.wait_for_health()
            waiting = await client.stream()

            process.terminate()
            with pytest.raises(ConnectionError):
                while True:
                    socket.create_connection(("127.0.0.1", URL(url).port)).close()
                    await asyncio.sleep(0.02)
            for stream in running:
                stream.close()

            assert (await last_event(waiting))["choices"][0]["finish_reason"] == "length"
            assert await asyncio.to_thread(process.wait) == 0


async def test_a_stream_that_outlasts_the_shutdown_timeout_ends_with_an_error(gateway, narrow):
    async with gateway(shutdown_timeout=0.1) as other:
        client = Client(other.url)
        ending = asyncio.create_task(last_event(await client.stream(**ENDLESS)))

    async with client:
        assert "shutting down" in (await ending)["error"]["message"]
    await narrow.wait_for_status(queue_depth=0, kv_blocks_used=0)
