import asyncio

import grpc
import pytest

from despina.errors import RequestError
from despina_gateway.triton.client import TritonClient
from tests.support.gateway import gateway_client
from tests.support.ports import free_ports

PLAIN = "The gateway has no connection to Triton. Try again shortly."


class Refusing(grpc.GenericRpcHandler):
    """Refuses to load as Triton does, and never answers anything else."""

    def __init__(self):
        self.is_asked = asyncio.Event()

    def service(self, details):
        async def answer(request, context):
            if details.method.endswith("Load"):
                await context.abort(grpc.StatusCode.UNAVAILABLE, "polling is enabled")
            self.is_asked.set()
            await asyncio.Future()

        return grpc.unary_unary_rpc_method_handler(answer)


async def test_tritons_words_are_passed_on_and_grpcs_are_not():
    server = grpc.aio.server(handlers=[triton := Refusing()])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    client = TritonClient(f"127.0.0.1:{port}")
    try:
        with pytest.raises(RequestError, match=r"^Triton reports: polling is enabled\.$"):
            await client.load("a")
        cut_off = asyncio.create_task(client.ready_versions())
        await triton.is_asked.wait()
        await server.stop(grace=None)
        for call in (cut_off, client.load("a"), client.unload("a"), client.is_decoder("a")):
            with pytest.raises(RequestError, match=f"^{PLAIN}$"):
                await call
    finally:
        await client.close()


async def test_every_api_says_plainly_that_triton_is_away():
    chat = {"model": "a", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    async with gateway_client(f"127.0.0.1:{free_ports(1)[0]}") as client:
        for path in ("/v1/chat/completions", "/v1/messages", "/api/chat", "/page/reply"):
            response = await client.send("POST", path, json=chat)
            assert (response.status, f'"{PLAIN}"' in await response.text()) == (503, True)
