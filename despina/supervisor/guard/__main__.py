"""Reads its orders, says "open" or why not, and serves until it is killed."""

import asyncio
import sys
from contextlib import AsyncExitStack

from despina.protocol.keys import Keyring
from despina.supervisor.guard import Orders
from despina.supervisor.guard.http_relay import relaying_http


async def main(orders: Orders) -> None:
    settings, sockets = orders.settings, orders.sockets
    keyring = Keyring(settings.api_key)
    relays = []
    if port := settings.http_port:
        relays.append(relaying_http(settings.http_host, port, sockets.http, keyring))
    if port := settings.triton_metrics_port:
        relays.append(relaying_http(settings.triton_host, port, sockets.metrics, keyring))
    if orders.relays_grpc:
        from despina.supervisor.guard.grpc_relay import relaying_grpc

        port = settings.triton_grpc_port
        relays.append(relaying_grpc(settings.triton_host, port, sockets.grpc, keyring))
    async with AsyncExitStack() as serving:
        try:
            for relay in relays:
                await serving.enter_async_context(relay)
        except (OSError, RuntimeError) as error:  # gRPC raises the second for a port in use.
            print(error, flush=True)
            return
        print("open", flush=True)
        await asyncio.Event().wait()


if line := sys.stdin.readline():
    asyncio.run(main(Orders.model_validate_json(line)))
