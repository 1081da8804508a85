import asyncio

import pytest

from despina.errors import RequestError
from despina.protocol.calls import GenerationRequest
from despina.protocol.events import Done
from despina_gateway.triton import multiplexed_stream, wire
from despina_gateway.triton.client import TritonClient
from despina_gateway.triton.multiplexed_stream import MultiplexedStream
from tests.support.gateway import ENDLESS


@pytest.fixture
async def client(narrow_server, narrow):
    client = TritonClient(narrow_server.grpc_address)
    yield client
    await client.close()


def request(**options):
    return GenerationRequest(prompt="Once", options=options)


async def opened(client, name="long"):
    stream = MultiplexedStream(client, name, heartbeat_timeout=300)
    await stream.wait_open()
    return stream


async def ending_of(inbox):
    try:
        while not isinstance(event := await inbox.get(), Done):
            pass
    except RequestError as error:
        return error
    return event


async def test_an_unread_generation_is_dropped_and_the_idle_stream_closes(
    client, narrow, monkeypatch
):
    monkeypatch.setattr(multiplexed_stream, "MAX_UNREAD_BYTES", 1000)
    stream = await opened(client)
    unread = stream.start(request(**ENDLESS))

    assert isinstance(await ending_of(stream.start(request())), Done)
    await stream.wait_closed()

    with pytest.raises(RequestError, match="not being read"):
        await unread.get()
    await narrow.wait_for_status(queue_depth=0, kv_blocks_used=0)


async def test_a_call_that_the_decoder_cannot_read_fails_alone(client):
    stream = await opened(client)
    unreadable = GenerationRequest.model_construct(prompt=[-1])

    endings = await asyncio.gather(*(ending_of(stream.start(r)) for r in (request(), unreadable)))

    assert [type(ending) for ending in endings] == [Done, RequestError]
    assert stream.takes_more
    stream.close()
    await stream.wait_closed()


async def test_broken_unicode_is_refused_before_it_is_sent(client):
    stream = await opened(client)

    with pytest.raises(RequestError, match="Unicode"):
        stream.start(request(chat_template_kwargs={"name": "\ud800"}))
    stream.close()
    await stream.wait_closed()


async def test_a_stream_to_a_model_that_is_not_loaded_fails_at_once(client):
    with pytest.raises(wire.NotLoaded):
        await opened(client, "absent")
