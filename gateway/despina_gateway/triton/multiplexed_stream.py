"""One stream that carries the events of many generations, a step at a time, or of many `Embed`s.

An open stream keeps its decoder in memory, even after Triton has unloaded or replaced it. So a
stream closes soon after its last generation. Triton routes no call to such a decoder, though its
successor relays a `Cancel`. A call that misses it *strands* the stream, which then starts nothing
more, and ends with a gRPC cancel once nobody waits for its events.
"""

import asyncio
import logging
import uuid
from collections import deque
from itertools import count
from typing import Any

import grpc
from pydantic import ValidationError

from despina.errors import ErrorCode, RequestError
from despina.protocol.calls import (
    HEARTBEAT_SECONDS,
    PROTOCOL_VERSION,
    Call,
    Cancel,
    Close,
    Embed,
    Generate,
    GenerationRequest,
    Open,
)
from despina.protocol.events import (
    Accepted,
    Delta,
    Done,
    Embedded,
    Failed,
    GenerationEvent,
    PromptProgress,
    PromptScores,
    Reply,
    decode_events,
)
from despina.protocol.replies import Opened
from despina_gateway.triton import wire
from despina_gateway.triton.client import Metadata, TritonClient, mismatched_versions

logger = logging.getLogger(__name__)

#: How far a reader may fall behind, in bytes of JSON: about ten thousand plain tokens.
MAX_UNREAD_BYTES = 2**20

#: Opening another costs one round trip.
_IDLE_SECONDS = 0.5
#: The Triton request ids of the calls that start nothing. `Open` has none.
_CANCEL, _CLOSE = "cancel", "close"


class Inbox:
    """One generation's unread events. Putting never waits, so a slow reader holds up nobody."""

    def __init__(self, generation_id: str) -> None:
        self.generation_id = generation_id
        self.num_unread_bytes = 0
        self._events: deque[tuple[GenerationEvent | Embedded | RequestError, int]] = deque()
        self._has_events = asyncio.Event()

    def put(self, event: GenerationEvent | Embedded | RequestError, num_bytes: int = 0) -> None:
        self._events.append((event, num_bytes))
        self.num_unread_bytes += num_bytes
        self._has_events.set()

    @property
    def has_delta(self) -> bool:
        return bool(self._events) and type(self._events[0][0]) is Delta

    def discard_unread(self) -> None:
        self._events.clear()
        self.num_unread_bytes = 0

    async def get(self) -> Accepted | PromptProgress | PromptScores | Delta | Done | Embedded:
        """A failure is raised. Cancelling this loses no event."""
        while not self._events:
            self._has_events.clear()
            await self._has_events.wait()
        event, num_bytes = self._events.popleft()
        self.num_unread_bytes -= num_bytes
        if isinstance(event, Failed):
            raise event.as_error()
        if isinstance(event, RequestError):
            raise event
        return event


class MultiplexedStream:
    """Every generation that is started here ends with `Done` or a failure, unless it is cancelled.

    Time is counted in ticks of the event loop's timer. A gateway that was itself held up then
    misses ticks, and does not blame the decoder for the silence.
    """

    def __init__(
        self,
        client: TritonClient,
        triton_name: str,
        heartbeat_timeout: float,
        proxy_metadata: Metadata = None,
    ) -> None:
        #: Of the Triton model that answers, once it is open.
        self.version = ""
        self._closed_by: RequestError | None = None
        self._opened: Opened | None = None
        self._is_answered = asyncio.Event()
        self._is_standing_by = False
        self._is_stranded = False
        self._triton_name = triton_name
        self._heartbeat_timeout = heartbeat_timeout
        self._name = uuid.uuid4().hex
        self._numbers = count()
        self._last_request: GenerationRequest | None = None
        self._inboxes: dict[str, Inbox] = {}
        self._lagging: set[Inbox] = set()
        self._num_silent_ticks = 0
        self._idle_timer: asyncio.TimerHandle | None = None
        self._outbox: asyncio.Queue[wire.InferRequest | None] = asyncio.Queue()
        opening = wire.pack(triton_name, Open(stream=self._name))
        # Triton 2.51 writes its refusal of an unloaded model without waiting for the gRPC call's
        # other writes, which can abort it. So the events get a gRPC call of their own, except
        # behind a proxy, which unloads nothing and could lead two calls to two replicas.
        self._grpc_calls = [client.stream(wire.requests_from(self._outbox), proxy_metadata)]
        if proxy_metadata:
            self._outbox.put_nowait(opening)
        else:
            self._grpc_calls.append(client.stream(iter([opening])))
        asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._tick)
        self._readers = [client.spawn(self._read(call)) for call in self._grpc_calls]

    @property
    def is_open(self) -> bool:
        return self._closed_by is None

    @property
    def takes_more(self) -> bool:
        return self.is_open and not self._is_stranded

    @property
    def is_idle(self) -> bool:
        return not self._inboxes

    async def wait_open(self) -> Opened:
        """Must come before `start`. Raises if no decoder will answer."""
        await self._is_answered.wait()
        if self._closed_by:
            raise self._closed_by
        assert self._opened
        return self._opened

    def stand_by(self) -> None:
        """Closes it in the decoder, which ends its heartbeats, but keeps the gRPC call open."""
        self._is_standing_by = True
        self._send(Close(stream=self._name), _CLOSE)

    def start(self, request: GenerationRequest | Embed) -> Inbox:
        """Its inbox raises `Moved` if the request is to be sent again, on another stream."""
        generation_id = f"{self._name[:8]}-{next(self._numbers)}"
        call: Call
        if isinstance(request, Embed):
            call = request.model_copy(update={"stream": self._name, "id": generation_id})
        else:
            call = Generate.after(self._last_request, self._name, generation_id, request)
            self._last_request = request
        self._send(call, generation_id)
        inbox = self._inboxes[generation_id] = Inbox(generation_id)
        return inbox

    def cancel(self, inbox: Inbox) -> None:
        """Stops the generation, unless it has ended. Its inbox gets nothing more."""
        if inbox.generation_id in self._inboxes:
            self._send(Cancel(stream=self._name, id=inbox.generation_id), _CANCEL)
            self._forget(inbox.generation_id)

    def close(self, reason: RequestError | None = None) -> None:
        """Fails what is left and hangs up. The stream is still read to its end."""
        if not self.is_open:
            return
        self._closed_by = reason or wire.unavailable("The model was stopped")
        self._is_answered.set()
        for inbox in self._inboxes.values():
            inbox.put(self._closed_by)
        self._inboxes.clear()
        if not self._is_standing_by:
            self._send(Close(stream=self._name), _CLOSE)
        self._outbox.put_nowait(None)

    async def wait_closed(self, timeout: float | None = None) -> None:
        await asyncio.wait(self._readers, timeout=timeout)

    def _send(self, call: Call, request_id: str) -> None:
        self._outbox.put_nowait(wire.pack(self._triton_name, call, request_id))

    async def _read(self, grpc_call: Any) -> None:
        try:
            async for response in grpc_call:
                if request_id := response.infer_response.id:
                    self._receive_refusal(request_id, response)
                else:
                    self._receive_events(response)
        except grpc.RpcError:
            self._abort(wire.unreachable())
        finally:
            self.close()

    def _receive_events(self, response: wire.StreamResponse) -> None:
        self._num_silent_ticks = 0
        self.version = self.version or response.infer_response.model_version
        try:
            self._deliver(wire.unpack(response))
        except RequestError as error:
            self.close(error)
        except ValidationError:
            self.close(mismatched_versions(self._triton_name))

    def _deliver(self, payload: bytes) -> None:
        events = decode_events(payload)
        for event in events:
            if isinstance(event, Reply):
                assert isinstance(event.result, Opened)
                if event.result.description.protocol_version != PROTOCOL_VERSION:
                    raise mismatched_versions(self._triton_name)
                self._opened = event.result
                self._is_answered.set()
                self._restart_idle_timer()
            elif inbox := self._inboxes.get(event.id):
                inbox.put(event, len(payload) // len(events))
                if type(event) in (Done, Failed) or (isinstance(event, Embedded) and event.is_last):
                    self._forget(event.id)
            elif isinstance(event, Failed) and not event.id:
                raise event.as_error()

    def _receive_refusal(self, request_id: str, response: wire.StreamResponse) -> None:
        """A call that its decoder takes gets no response."""
        error: RequestError = wire.Moved()
        try:
            wire.unpack(response)
        except wire.NotLoaded:
            pass  # The next stream will say so, unless the model is back by then.
        except RequestError as refusal:
            error = refusal
        self._is_stranded |= isinstance(error, wire.Moved)
        if request_id == _CLOSE:
            # No final response is on its way, so there is none for a gRPC cancel to race.
            self._grpc_calls[-1].cancel()
        elif inbox := self._inboxes.get(request_id):
            inbox.put(error)
            self._forget(request_id)

    def _forget(self, generation_id: str) -> None:
        del self._inboxes[generation_id]
        if self.is_idle:
            self._restart_idle_timer()

    def _restart_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        seconds = 0 if self._is_stranded else _IDLE_SECONDS
        self._idle_timer = asyncio.get_running_loop().call_later(seconds, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.is_idle and not self._is_standing_by:
            self.close()

    def _abort(self, reason: RequestError) -> None:
        self.close(reason)
        for grpc_call in self._grpc_calls:
            grpc_call.cancel()

    def _tick(self) -> None:
        if all(reader.done() for reader in self._readers):
            return
        asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._tick)
        if self._is_standing_by and self.is_open:
            return
        self._num_silent_ticks += 1
        self._drop_lagging_readers()
        if self._num_silent_ticks * HEARTBEAT_SECONDS > self._heartbeat_timeout:
            logger.error("The decoder %s has stopped sending heartbeats.", self._triton_name)
            self._abort(wire.unavailable("The decoder has stopped responding"))

    def _drop_lagging_readers(self) -> None:
        """Drops those who are behind at two ticks in a row, which one large event cannot cause."""
        lagging = {i for i in self._inboxes.values() if i.num_unread_bytes > MAX_UNREAD_BYTES}
        for inbox in lagging & self._lagging:
            self.cancel(inbox)
            inbox.discard_unread()
            message = "The reply was dropped, as it was not being read."
            inbox.put(RequestError(ErrorCode.CANCELLED, message))
        self._lagging = lagging
