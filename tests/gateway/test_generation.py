import asyncio

import pytest

from tests.support.gateway import ENDLESS, eventually, last_event

GENERATED = "vllm:generation_tokens_total"
LONG_PROMPT = [5 + number % 200 for number in range(60_000)]


async def stay(client, stream, **fields):
    """Sends a request and stays connected until this is cancelled."""
    if not stream:
        await client.post(**fields)
        return
    response = await client.stream(**fields)
    try:
        await response.read()
    finally:
        response.close()


@pytest.mark.parametrize("stream", [True, False])
async def test_a_client_that_leaves_while_decoding_stops_the_work(narrow, stream):
    before = await narrow.metric(GENERATED)
    request = asyncio.create_task(stay(narrow, stream, **ENDLESS))

    async def is_decoding():
        return await narrow.metric(GENERATED) > before

    await eventually(is_decoding)
    request.cancel()

    await narrow.wait_for_status(queue_depth=0, kv_blocks_used=0)
    assert await narrow.metric(GENERATED) - before < ENDLESS["max_tokens"] / 2


@pytest.mark.parametrize("stream", [True, False])
async def test_a_client_that_leaves_in_prefill_stops_the_work(narrow, stream):
    before = await narrow.metric(GENERATED)
    request = asyncio.create_task(stay(narrow, stream, prompt=LONG_PROMPT))
    await narrow.wait_for_status(num_running=1)
    request.cancel()

    await narrow.wait_for_status(queue_depth=0, kv_blocks_used=0)
    assert await narrow.metric(GENERATED) == before


@pytest.mark.parametrize("stream", [True, False])
async def test_a_client_that_leaves_the_queue_is_never_run(narrow, stream):
    aborts = await narrow.metric("vllm:request_success_total", finished_reason="abort")
    running = [await narrow.stream(**ENDLESS) for _ in range(2)]
    request = asyncio.create_task(stay(narrow, stream))
    await narrow.wait_for_status(num_running=2, num_waiting=1)
    request.cancel()

    await narrow.wait_for_status(num_running=2, num_waiting=0)
    assert await narrow.metric("vllm:request_success_total", finished_reason="abort") == aborts + 1
    assert not any(stream.closed for stream in running)


async def test_a_full_queue_is_a_429_until_there_is_room(narrow):
    streams = [await narrow.stream(**ENDLESS) for _ in range(5)]

    for stream in (True, False):
        refusal = await narrow.post(stream=stream)
        assert (refusal.status, refusal.headers["Retry-After"]) == (429, "1")
        assert (await refusal.json())["error"]["code"] == "queue_full"
    assert await narrow.get("/load") == {"server_load": 5}

    for stream in streams:
        stream.close()
    await narrow.wait_for_status(queue_depth=0)
    assert await narrow.text()


async def test_the_most_urgent_waiting_request_gets_the_free_place(narrow):
    running = [await narrow.stream(priority=-9, **ENDLESS) for _ in range(2)]
    # Once it had the place, this one would keep it for minutes.
    earlier = await narrow.stream(priority=5, **ENDLESS)
    urgent = await narrow.stream(priority=1)
    await narrow.wait_for_status(num_running=2, num_waiting=2)

    running[0].close()

    assert (await last_event(urgent))["choices"][0]["finish_reason"] == "length"
    assert not earlier.closed


async def test_requests_that_share_a_line_each_get_their_own_reply(narrow):
    prompts = [f"Story number {number}:" for number in range(5)]
    alone = [await narrow.text(prompt=prompt, max_tokens=24) for prompt in prompts]

    together = await asyncio.gather(*(narrow.text(prompt=p, max_tokens=24) for p in prompts))

    assert together == alone
    assert len(set(alone)) > 1


async def test_a_request_over_grpcs_default_size_limit_reaches_the_decoder(narrow):
    reply = await narrow.complete(max_tokens=1, prompt=[5], stop_token_ids=[200] * 2**20)
    assert reply["usage"]["completion_tokens"] == 1
