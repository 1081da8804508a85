"""A model's end of the gateways' multiplexed streams; see `despina.protocol.calls`."""

import hashlib
import socket
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Protocol

from despina.backend.responder import Responder
from despina.backend.watch import Watch
from despina.errors import ErrorCode, RequestError, invalid
from despina.protocol import calls
from despina.protocol.calls import HEARTBEAT_SECONDS
from despina.protocol.events import Event, Reply
from despina.protocol.replies import Description, EmbedderDescription, Opened

_MAX_STREAMS = 4096
# Half the promised interval, which leaves room for a late tick.
_BEAT_SECONDS = HEARTBEAT_SECONDS / 2


#: The socket queues as few as ten messages, and is read every 50 ms.
_SEND_SECONDS = 0.1
_MAX_MESSAGES_AT_ONCE = 1024
_MAX_MESSAGE_BYTES = 4096


class StreamedModel(Protocol):
    """A decoder's or an embedder's front door."""

    @property
    def is_healthy(self) -> bool: ...

    def cancel(self, sink: Any, id: str, /) -> None: ...

    def cancel_all(self, sink: Any, /) -> None: ...


class StreamSink:
    def __init__(self, name: str, responder: Responder, service: StreamedModel) -> None:
        self._relayed = _RelayedCancels(name)
        #: For `Generate.repeated`.
        self.last_request: calls.GenerationRequest | None = None
        self._responder = responder
        self._service = service
        self._checked_at = time.monotonic()

    @property
    def is_open(self) -> bool:
        return not self._responder.is_finished

    def close(self) -> None:
        self._responder.send_events([], final=True)
        self._service.cancel_all(self)

    def send(self, events: Sequence[Event]) -> None:
        self._responder.send_events([*events], final=False)

    def tick(self) -> bool:
        for id in self._relayed.take():
            self._service.cancel(self, id)
        now = time.monotonic()
        if now - self._checked_at >= _BEAT_SECONDS:
            self._checked_at = now
            if self._responder.is_cancelled():
                self.close()
        # A stuck model stays silent, so that the gateway fails its streams.
        if now - self._responder.last_sent_at >= _BEAT_SECONDS and self._service.is_healthy:
            self._responder.send_events([], final=False)
        if self.is_open:
            return True
        self.close()  # A send that failed has left its requests running.
        self._relayed.close()
        return False


class Streams:
    """Only ever called by Triton's one execute thread."""

    def __init__(
        self, service: StreamedModel, description: Description | EmbedderDescription, watch: Watch
    ) -> None:
        self._service = service
        self._watch = watch
        self._streams: dict[str, StreamSink] = {}
        self._opened = Opened(kind="opened", instance_id=uuid.uuid4().hex, description=description)

    def control(self, call: calls.Open | calls.Cancel | calls.Close, responder: Responder) -> None:
        if isinstance(call, calls.Open):
            self._open(call.stream, responder)
        elif stream := self._find(call.stream, responder):
            if isinstance(call, calls.Cancel):
                self._service.cancel(stream, call.id)
            else:
                stream.close()
            responder.finish()
        elif isinstance(call, calls.Cancel):
            _relay(call)

    def start(
        self,
        call: calls.Generate | calls.Embed,
        responder: Responder,
        begin: Callable[[StreamSink], None],
    ) -> None:
        if stream := self._find(call.stream, responder):
            begin(stream)
            # The watch may have closed the stream just before the request was listed.
            if not stream.is_open:
                self._service.cancel(stream, call.id)
            responder.finish()

    def close(self) -> None:
        for stream in self._streams.values():
            stream.close()

    def _open(self, name: str, responder: Responder) -> None:
        self._streams = {name: stream for name, stream in self._streams.items() if stream.is_open}
        if name in self._streams:
            raise invalid("A stream of this name is already open.")
        if len(self._streams) >= _MAX_STREAMS:
            raise RequestError(ErrorCode.QUEUE_FULL, f"{_MAX_STREAMS} streams are already open.")
        stream = self._streams[name] = StreamSink(name, responder, self._service)
        responder.send_events([Reply(type="reply", result=self._opened)], final=False)
        self._watch.add(stream)

    def _find(self, name: str, responder: Responder) -> StreamSink | None:
        """If it has none of this name, it tells the caller so."""
        if (stream := self._streams.get(name)) and stream.is_open:
            return stream
        responder.send_events([], final=True)
        return None


class _RelayedCancels:
    """Brings a `Cancel` to its stream's model, after Triton has stopped routing calls there.

    During a rollout the call reaches the new version, which passes it on through this socket.
    Other users can see the socket's name and write to it, so a message must bring the stream's.
    """

    def __init__(self, stream: str) -> None:
        self._prefix = f"{stream} ".encode()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.bind(_address(stream))

    def take(self) -> Iterator[str]:
        """The ids that have arrived."""
        with suppress(BlockingIOError):
            for _ in range(_MAX_MESSAGES_AT_ONCE):
                if (message := self._socket.recv(_MAX_MESSAGE_BYTES)).startswith(self._prefix):
                    yield message.removeprefix(self._prefix).decode()

    def close(self) -> None:
        self._socket.close()


def _relay(call: calls.Cancel) -> None:
    """If it is lost, the work ends with its stream."""
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.settimeout(_SEND_SECONDS)
        sender.connect(_address(call.stream))
        sender.send(f"{call.stream} {call.id}".encode())


def _address(stream: str) -> str:
    return f"\0despina-cancel-{hashlib.sha256(stream.encode()).hexdigest()}"
