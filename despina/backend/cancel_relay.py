"""Takes a `Cancel` to the model that has its stream, after Triton has stopped routing calls there.

During a rollout the call reaches the new version, which passes it on through the stream's socket.
Other users can see that socket's name and write to it, so a message must bring the stream's name.
"""

import hashlib
import socket
from collections.abc import Iterator
from contextlib import suppress

from despina.protocol.calls import Cancel

#: The socket queues as few as ten messages, and is read every 50 ms.
_SEND_SECONDS = 0.1
_MAX_MESSAGES_AT_ONCE = 1024
_MAX_MESSAGE_BYTES = 4096


class RelayedCancels:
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


def relay(call: Cancel) -> None:
    """If it is lost, the work ends with its stream."""
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.settimeout(_SEND_SECONDS)
        sender.connect(_address(call.stream))
        sender.send(f"{call.stream} {call.id}".encode())


def _address(stream: str) -> str:
    return f"\0despina-cancel-{hashlib.sha256(stream.encode()).hexdigest()}"
