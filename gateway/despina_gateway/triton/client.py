"""One gRPC channel to Triton: its model control, and the calls that stand alone."""

import asyncio
from collections.abc import AsyncIterable, Coroutine, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import grpc
from pydantic import BaseModel, ValidationError
from tritonclient.grpc import service_pb2, service_pb2_grpc

from despina.errors import ErrorCode, RequestError
from despina.protocol import tensors
from despina.protocol.addresses import is_connection_failure
from despina.protocol.calls import Query
from despina.protocol.events import Failed, Reply, decode_events
from despina.protocol.keys import as_metadata
from despina_gateway.triton import wire

ResultT = TypeVar("ResultT", bound=BaseModel)
#: gRPC metadata, by which a proxy chooses the replica.
Metadata = Mapping[str, str] | None

QUERY_SECONDS = 60.0
#: A living decoder answers a question about itself far sooner, however busy it is.
ANSWER_SECONDS = 4.0
_CONTROL_SECONDS = 10.0
_LOAD_SECONDS = 1800.0
_UNLOAD_SECONDS = 60.0
_UNLOAD_POLL_SECONDS = 0.05
#: Longer than the longest back-off below, with its jitter.
_RECONNECT_SECONDS = 0.3
_MAX_MESSAGE_BYTES = 2**30

_CHANNEL_OPTIONS = {
    "grpc.max_send_message_length": _MAX_MESSAGE_BYTES,
    "grpc.max_receive_message_length": _MAX_MESSAGE_BYTES,
    # The default back-off grows to two minutes, and Triton restarts in two seconds.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 200,
    "grpc.dns_min_time_between_resolutions_ms": 1000,
    # A proxy in the environment is meant for downloads.
    "grpc.enable_http_proxy": 0,
    # Leaving the ready state must mean that Triton has gone.
    "grpc.client_idle_timeout_ms": 2**31 - 1,
}


class TritonClient:
    """Every failure is a `RequestError`."""

    def __init__(self, url: str, keys: Sequence[str] = ()) -> None:
        self._key = as_metadata(keys)
        self._channel = grpc.aio.insecure_channel(url, options=list(_CHANNEL_OPTIONS.items()))
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._tasks: set[asyncio.Task[Any]] = set()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._channel.close()

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Runs `work` to its end, whatever becomes of the handler that started it.

        A gRPC cancel that races a final response leaves Triton unable to unload the model, so
        streams are read by tasks that no departing client can cancel.
        """
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, RequestError):
            raise error

    async def wait_until_connected(self) -> None:
        await self._channel.channel_ready()

    async def wait_until_disconnected(self) -> None:
        await self._channel.wait_for_state_change(grpc.ChannelConnectivity.READY)

    def stream(
        self,
        requests: Iterable[wire.InferRequest] | AsyncIterable[wire.InferRequest],
        metadata: Metadata = None,
        timeout: float | None = None,
    ) -> Any:
        pairs = (*self._key, *(metadata or {}).items())
        return self._stub.ModelStreamInfer(requests, metadata=pairs, timeout=timeout)

    async def ask(
        self,
        triton_name: str,
        query: Query,
        kind: type[ResultT],
        timeout: float = QUERY_SECONDS,
        metadata: Metadata = None,
    ) -> ResultT:
        payload = await self.send(wire.pack(triton_name, query), timeout, metadata)
        if isinstance(result := read_result(payload, triton_name), kind):
            return result
        raise mismatched_versions(triton_name)

    async def send(
        self, request: wire.InferRequest, timeout: float, metadata: Metadata = None
    ) -> bytes:
        """A request that has one response."""
        # Triton may be up, and another gateway process have said so, since our last try.
        if self._channel.get_state() is grpc.ChannelConnectivity.TRANSIENT_FAILURE:
            await asyncio.sleep(_RECONNECT_SECONDS)
        exchange = self.spawn(self._exchange(request, metadata, timeout))
        await asyncio.wait([exchange], timeout=timeout)
        if not exchange.done():
            raise wire.unavailable(f"{request.model_name} gave no answer in {timeout:g} seconds")
        return bytes(exchange.result())

    async def _exchange(
        self, request: wire.InferRequest, metadata: Metadata, timeout: float
    ) -> bytes:
        try:
            stream = self.stream(iter([request]), metadata, timeout=max(timeout, QUERY_SECONDS))
            responses = [response async for response in stream]
        except grpc.RpcError as error:
            raise wire.unreachable() from error
        if not responses:
            raise wire.unavailable("Triton ended the call without an answer")
        return wire.unpack(responses[0])

    async def ready_versions(self) -> dict[str, list[str]]:
        """Of each model in the repository."""
        versions: dict[str, list[str]] = {}
        for row in await self._index():
            versions.setdefault(row.name, []).extend([row.version] * (row.state == "READY"))
        return versions

    async def is_decoder(self, triton_name: str) -> bool:
        request = service_pb2.ModelMetadataRequest(name=triton_name)
        metadata = await self._control(self._stub.ModelMetadata, request)
        return any(tensor.name == tensors.CALL for tensor in metadata.inputs)

    async def load(self, triton_name: str) -> None:
        request = service_pb2.RepositoryModelLoadRequest(model_name=triton_name)
        await self._control(self._stub.RepositoryModelLoad, request, _LOAD_SECONDS)

    async def unload(self, triton_name: str) -> None:
        """Returns once the model's memory is free, which Triton's own call does not wait for."""
        request = service_pb2.RepositoryModelUnloadRequest(model_name=triton_name)
        await self._control(self._stub.RepositoryModelUnload, request)
        for _ in range(int(_UNLOAD_SECONDS / _UNLOAD_POLL_SECONDS)):
            states = {row.state for row in await self._index() if row.name == triton_name}
            if states.isdisjoint(("READY", "UNLOADING")):
                return
            await asyncio.sleep(_UNLOAD_POLL_SECONDS)
        raise wire.unavailable(f"Triton is still unloading {triton_name}, which has other callers")

    async def _index(self) -> Any:
        request = service_pb2.RepositoryIndexRequest()
        return (await self._control(self._stub.RepositoryIndex, request)).models

    async def _control(self, method: Any, request: Any, timeout: float = _CONTROL_SECONDS) -> Any:
        try:
            return await method(request, timeout=timeout, metadata=self._key)
        except grpc.aio.AioRpcError as error:
            if is_connection_failure(error.details()):
                raise wire.unreachable() from error
            raise RequestError(ErrorCode.UNAVAILABLE, _explain(error)) from error


def read_result(payload: bytes, triton_name: str) -> BaseModel:
    """The one result that answers a call. Raises the failure that came in its place."""
    try:
        events = decode_events(payload)
    except ValidationError:
        events = []
    match events:
        case [Reply(result=result)]:
            return result
        case [Failed() as failure]:
            raise failure.as_error()
    raise mismatched_versions(triton_name)


def mismatched_versions(triton_name: str) -> RequestError:
    return RequestError(
        ErrorCode.UNAVAILABLE,
        f"The decoder {triton_name} speaks another version of Despina's protocol. Run the same "
        "release in the gateway and in Triton.",
    )


def _explain(error: grpc.aio.AioRpcError) -> str:
    if error.code() is grpc.StatusCode.UNAUTHENTICATED:
        return "Triton wants a key. Give the gateway, as its first --api-key, one of Triton's."
    # A Python model's error ends with its stack, which Triton has logged already.
    details = (error.details() or error.code().name).partition("\n\nAt:")[0]
    return f"Triton reports: {details.strip().rstrip('.')}."
