"""Passes on the gRPC calls that bring a key, as bytes that it does not parse."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from despina.protocol.addresses import bracketed, is_connection_failure
from despina.protocol.keys import SCOPE_PARAMETER, Keyring
from despina.supervisor.guard import REFUSAL

_PUBLIC_METHODS = (
    "/grpc.health.v1.Health/Check",
    "/inference.GRPCInferenceService/ServerLive",
    "/inference.GRPCInferenceService/ServerReady",
)
_NOT_PASSED_ON = ("authorization", "authorization-bin", "x-api-key", "user-agent", SCOPE_PARAMETER)
_AWAY = "Triton is not running at the moment. Try again shortly."
#: As Triton's own.
_SIZE_LIMITS = [(f"grpc.max_{way}_message_length", 2**31 - 1) for way in ("send", "receive")]


@asynccontextmanager
async def relaying_grpc(
    host: str, port: int, socket: Path, keyring: Keyring
) -> AsyncIterator[None]:
    options = [*_SIZE_LIMITS, ("grpc.enable_http_proxy", 0), ("grpc.so_reuseport", 0)]
    async with grpc.aio.insecure_channel(f"unix:{socket}:{port}", options) as triton:
        server = grpc.aio.server(handlers=[_Relay(triton, keyring)], options=options)
        server.add_insecure_port(f"{bracketed(host or '0.0.0.0')}:{port}")
        await server.start()
        try:
            yield
        finally:
            await server.stop(grace=None)


class _Relay(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(self, triton: Any, keyring: Keyring) -> None:
        self._triton = triton
        self._keyring = keyring

    def service(self, details: Any) -> Any:
        """On the wire, a single message is a stream of one."""
        return grpc.stream_stream_rpc_method_handler(partial(self._relay, details.method))

    async def _relay(self, method: str, requests: AsyncIterator[bytes], context: Any) -> None:
        metadata = dict(context.invocation_metadata())
        scope = self._keyring.admit(metadata)
        if scope is None and method not in _PUBLIC_METHODS:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, REFUSAL)
        passed_on = [pair for pair in metadata.items() if pair[0] not in _NOT_PASSED_ON]
        passed_on.append((SCOPE_PARAMETER, scope or ""))
        # A health check has nothing to say, so what a caller with no key sends is never read.
        messages = iter([b""]) if scope is None else requests
        call = self._triton.stream_stream(method)(messages, metadata=passed_on)
        try:
            async for response in call:
                await context.write(response)
        except grpc.aio.AioRpcError as error:
            is_away = is_connection_failure(error.details())
            await context.abort(error.code(), _AWAY if is_away else error.details())
        finally:
            call.cancel()  # The caller's cancel, or its deadline, reaches the model.
