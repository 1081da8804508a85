"""One gRPC stream that carries the events of many generations, a step at a time."""

import asyncio
import logging
import uuid
from collections import deque
from itertools import count

import grpc

from despina.errors import ErrorCode, RequestError
from despina.protocol.calls import (
    HEARTBEAT_SECONDS,
    Call,
    Cancel,
    Close,
    Generate,
    GenerationRequest,
    Open,
)
from despina.protocol.events import Done, Failed, GenerationEvent, Reply, decode_events
from despina.protocol.replies import Opened
from despina_gateway.triton import wire
from despina_gateway.triton.client import Metadata, TritonClient

logger = logging.getLogger(__name__)

#: How far a reader may fall behind, in bytes of JSON: about ten thousand plain tokens.
MAX_UNREAD_BYTES = 2**20

#: An open stream keeps Triton from unloading its model, so an unused one is soon closed.
_MAX_IDLE_TICKS = 2


class Inbox:
    """One generation's unread events. Putting never waits, so a slow reader holds up nobody."""

    def __init__(self, generation_id: str) -> None:
        self.generation_id = generation_id
        self.num_unread_bytes = 0
        self._events: deque[tuple[GenerationEvent, int]] = deque()
        self._has_events = asyncio.Event()

    def put(self, event: GenerationEvent, num_bytes: int = 0) -> None:
        self._events.append((event, num_bytes))
        self.num_unread_bytes += num_bytes
        self._has_events.set()

    def fail(self, error: RequestError) -> None:
        self.put(Failed.of(self.generation_id, error))

    def discard_unread(self) -> None:
        self._events.clear()
        self.num_unread_bytes = 0

    async def get(self) -> GenerationEvent:
        """Cancelling this loses no event."""
        while not self._events:
            self._has_events.clear()
            await self._has_events.wait()
        event, num_bytes = self._events.popleft()
        self.num_unread_bytes -= num_bytes
        return event


class MultiplexedStream:
    """Every generation that is started here ends with `Done` or `Failed`, unless it is cancelled.

    Time is counted in ticks of the event loop's timer. A gateway that was itself held up then
    misses ticks, and does not blame the decoder for the silence.
    """

    def __init__(
        self,
        client: TritonClient,
        triton_name: str,
        heartbeat_timeout: float,
        metadata: Metadata = None,
    ) -> None:
        self._closed_by: RequestError | None = None
        self._instance_id = ""
        self._is_answered = asyncio.Event()
        self._is_standing_by = False
        self._triton_name = triton_name
        self._heartbeat_timeout = heartbeat_timeout
        self._name = uuid.uuid4().hex
        self._numbers = count()
        self._inboxes: dict[str, Inbox] = {}
        self._lagging: set[Inbox] = set()
        self._num_silent_ticks = 0
        self._num_idle_ticks = 0
        self._outbox: asyncio.Queue[wire.InferRequest | None] = asyncio.Queue()
        self._send(Open(stream=self._name))
        self._call = client.stream(wire.requests_from(self._outbox), metadata)
        self._timer = asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._tick)
        self._reader = client.spawn(self._read())

    @property
    def is_open(self) -> bool:
        return self._closed_by is None

    @property
    def is_idle(self) -> bool:
        return not self._inboxes

    async def wait_open(self) -> str:
        """The instance id of the decoder that has answered. Raises if none will."""
        await self._is_answered.wait()
        if self._closed_by:
            raise RequestError(self._closed_by.code, self._closed_by.message)
        return self._instance_id

    def stand_by(self) -> None:
        """Closes it in the decoder, which ends its heartbeats, but keeps the gRPC call open."""
        self._is_standing_by = True
        self._send(Close(stream=self._name))

    def start(self, request: GenerationRequest) -> Inbox:
        generation_id = f"{self._name[:8]}-{next(self._numbers)}"
        self._send(Generate(stream=self._name, id=generation_id, request=request), generation_id)
        self._num_idle_ticks = 0
        inbox = self._inboxes[generation_id] = Inbox(generation_id)
        return inbox

    def cancel(self, inbox: Inbox) -> None:
        """Stops the generation, unless it has ended. Its inbox gets nothing more."""
        if self._inboxes.pop(inbox.generation_id, None):
            self._send(Cancel(stream=self._name, id=inbox.generation_id))

    def close(self, reason: RequestError | None = None) -> None:
        """Fails what is left and hangs up. The stream is still read to its end."""
        if not self.is_open:
            return
        self._closed_by = reason or wire.unavailable("The model was stopped")
        self._is_answered.set()
        for inbox in self._inboxes.values():
            inbox.fail(self._closed_by)
        self._inboxes.clear()
        if not self._is_standing_by:
            self._send(Close(stream=self._name))
        self._outbox.put_nowait(None)

    async def wait_closed(self, timeout: float | None = None) -> None:
        await asyncio.wait([self._reader], timeout=timeout)

    def _send(self, call: Call, request_id: str = "") -> None:
        self._outbox.put_nowait(wire.pack(self._triton_name, call, request_id))

    async def _read(self) -> None:
        try:
            async for response in self._call:
                self._num_silent_ticks = 0
                self._receive(response)
        except grpc.RpcError:
            self.close(wire.unreachable())
        finally:
            self._timer.cancel()
            self.close()

    def _receive(self, response: wire.StreamResponse) -> None:
        try:
            self._deliver(wire.unpack(response))
        except RequestError as error:
            # Only a `Generate` call has an id, and its refusal concerns nobody else.
            if not (generation_id := response.infer_response.id):
                self.close(error)
            elif inbox := self._inboxes.pop(generation_id, None):
                inbox.fail(error)

    def _deliver(self, payload: bytes) -> None:
        events = decode_events(payload)
        for event in events:
            if isinstance(event, Reply):
                assert isinstance(event.result, Opened)
                self._instance_id = event.result.instance_id
                self._is_answered.set()
            elif inbox := self._inboxes.get(event.id):
                inbox.put(event, len(payload) // len(events))
                if type(event) in (Done, Failed):
                    del self._inboxes[event.id]
            elif isinstance(event, Failed) and not event.id:
                raise event.as_error()

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._tick)
        if self._is_standing_by and self.is_open:
            return
        self._num_silent_ticks += 1
        self._num_idle_ticks += self.is_idle and self._is_answered.is_set()
        self._drop_lagging_readers()
        if self._num_silent_ticks * HEARTBEAT_SECONDS > self._heartbeat_timeout:
            logger.error("The decoder %s has stopped sending heartbeats.", self._triton_name)
            self.close(wire.unavailable("The decoder has stopped responding"))
            self._call.cancel()
        elif self._num_idle_ticks > _MAX_IDLE_TICKS:
            self.close()

    def _drop_lagging_readers(self) -> None:
        """Drops those who are behind at two ticks in a row, which one large event cannot cause."""
        lagging = {i for i in self._inboxes.values() if i.num_unread_bytes > MAX_UNREAD_BYTES}
        for inbox in lagging & self._lagging:
            self.cancel(inbox)
            inbox.discard_unread()
            inbox.fail(
                RequestError(
                    ErrorCode.CANCELLED, "The reply was dropped, as it was not being read."
                )
            )
        self._lagging = lagging
