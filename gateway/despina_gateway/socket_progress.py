"""Asks Linux how much of a reply its client has read.

A write succeeds until the buffers at both ends are full, and they hold megabytes: hours of a stream
under load. A write that blocks is therefore far too late a sign.
"""

import fcntl
import socket
import struct
import termios
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

#: `tcpi_bytes_acked` in Linux's `struct tcp_info`.
_BYTES_ACKED = struct.Struct("=120xQ")
_INT = struct.Struct("=i")
_ESTABLISHED = "01"


class ReadingProgress(NamedTuple):
    #: Never too many. Of a client on another machine, those that its kernel has taken.
    num_read_bytes: int
    has_unread: bool


def num_unsent_bytes(sock: socket.socket) -> int:
    """Those in our kernel that the client's has not taken."""
    return _queue_size(sock, termios.TIOCOUTQ)


def num_arrived_bytes(sock: socket.socket) -> int:
    """Those from the client that we have yet to read."""
    return _queue_size(sock, termios.FIONREAD)


def tcp_progress(socks: list[socket.socket]) -> dict[socket.socket, ReadingProgress]:
    """A socket that has been closed is left out. This may take tens of milliseconds."""
    delivered = {}
    for sock in socks:
        with suppress(OSError, struct.error):
            info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.size)
            ports = (sock.getpeername()[1], sock.getsockname()[1])
            delivered[sock] = (_BYTES_ACKED.unpack(info)[0], ports)
    # Second, so that what arrives between the two looks is not taken for read.
    queues = _local_receive_queues() if delivered else {}
    progress = {}
    for sock, (num_acked, ports) in delivered.items():
        num_queued = queues.get(ports, 0)
        has_unread = num_queued + num_unsent_bytes(sock) > 0
        progress[sock] = ReadingProgress(num_acked - num_queued, has_unread)
    return progress


def _queue_size(sock: socket.socket, which: int) -> int:
    with suppress(OSError, ValueError):
        return int(_INT.unpack(fcntl.ioctl(sock, which, bytes(_INT.size)))[0])
    return 0


def _local_receive_queues() -> dict[tuple[int, int], int]:
    """The bytes that wait in this machine's TCP sockets, by their own and their peer's port."""
    queues = {}
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            for row in Path("/proc/net", table).read_text().splitlines()[1:]:
                _, own, peer, state, sizes, *_ = row.split()
                if state == _ESTABLISHED:
                    queues[_last_number(own), _last_number(peer)] = _last_number(sizes)
    return queues


def _last_number(field: str) -> int:
    return int(field.rpartition(":")[2], 16)
