"""One `Embed` call, on a gRPC stream of its own.

It may take minutes, so it has no deadline. The embedder is asked how it is instead. Those questions
and the `Abandon` follow on the same stream, so they reach the same replica, and never ahead of it.
"""

import asyncio

import grpc

from despina.errors import RequestError
from despina.protocol.calls import HEARTBEAT_SECONDS, Abandon, Embed, GetStatus
from despina.protocol.replies import Embeddings, Status
from despina_gateway.triton import wire
from despina_gateway.triton.client import TritonClient, mismatched_versions, read_result


class EmbedStream:
    def __init__(self, client: TritonClient, triton_name: str, heartbeat_timeout: float) -> None:
        self._client = client
        self._triton_name = triton_name
        self._heartbeat_timeout = heartbeat_timeout
        self._outbox: asyncio.Queue[wire.InferRequest | None] = asyncio.Queue()
        self._num_silent_ticks = 0

    async def run(self, call: Embed) -> Embeddings:
        """Leaving early stops the work. The stream is still read to its end."""
        self._outbox.put_nowait(wire.pack(self._triton_name, call))
        outcomes: asyncio.Queue[Embeddings | RequestError] = asyncio.Queue()
        self._client.spawn(self._read(outcomes))
        try:
            outcome = await self._await_first(outcomes)
        except BaseException:
            self._outbox.put_nowait(wire.pack(self._triton_name, Abandon(id=call.id)))
            raise
        finally:
            self._outbox.put_nowait(None)
        if isinstance(outcome, RequestError):
            raise outcome
        return outcome

    async def _await_first(
        self, outcomes: asyncio.Queue[Embeddings | RequestError]
    ) -> Embeddings | RequestError:
        while self._num_silent_ticks * HEARTBEAT_SECONDS <= self._heartbeat_timeout:
            try:
                return await asyncio.wait_for(outcomes.get(), HEARTBEAT_SECONDS)
            except TimeoutError:
                self._num_silent_ticks += 1
                self._outbox.put_nowait(wire.pack(self._triton_name, GetStatus()))
        raise wire.unavailable("The embedding model is dead or stuck")

    async def _read(self, outcomes: asyncio.Queue[Embeddings | RequestError]) -> None:
        try:
            async for response in self._client.stream(wire.requests_from(self._outbox)):
                if outcome := self._interpret(response):
                    outcomes.put_nowait(outcome)
        except grpc.RpcError:
            outcomes.put_nowait(wire.unreachable())
        else:
            outcomes.put_nowait(wire.unavailable("Triton ended the call without an answer"))

    def _interpret(self, response: wire.StreamResponse) -> Embeddings | RequestError | None:
        try:
            result = read_result(wire.unpack(response), self._triton_name)
        except RequestError as error:
            return error
        match result:
            case Embeddings():
                return result
            case Status(healthy=healthy):
                if healthy:
                    self._num_silent_ticks = 0
                return None
        return mismatched_versions(self._triton_name)
