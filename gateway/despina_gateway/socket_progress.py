"""Asks Linux how much of a reply its client has read.

A write succeeds until the buffers at both ends are full, and they hold megabytes: hours of a stream
under load. A write that blocks is therefore far too late a sign.
"""

import fcntl
import socket
import struct
import termios
from contextlib import suppress
from typing import NamedTuple

#: `tcpi_bytes_acked` in Linux's `struct tcp_info`.
_BYTES_ACKED = struct.Struct("=120xQ")
_INT = struct.Struct("=i")
#: From sock_diag(7): a question about one TCP socket, and the answer's kind, state and queue.
_SOCK_DIAG, _BY_FAMILY, _ESTABLISHED = 4, 20, 1
_QUESTION, _ANSWER = struct.Struct("=IHH8xBB6xHH16s16s4xq"), struct.Struct("=4xH11xB54xI")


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


def tcp_progress(sock: socket.socket) -> ReadingProgress | None:
    """None for a Unix socket, or one that has been closed."""
    try:
        info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.size)
        [num_acked] = _BYTES_ACKED.unpack(info)
    except (OSError, struct.error):
        return None
    # Second, so that what arrives between the two looks is not taken for read.
    num_queued = _num_queued_at_peer(sock)
    has_unread = num_queued + num_unsent_bytes(sock) > 0
    return ReadingProgress(num_acked - num_queued, has_unread)


def _queue_size(sock: socket.socket, which: int) -> int:
    with suppress(OSError, ValueError):
        return int(_INT.unpack(fcntl.ioctl(sock, which, bytes(_INT.size)))[0])
    return 0


def _num_queued_at_peer(sock: socket.socket) -> int:
    """Those that wait in the client's socket, if that is on this machine."""
    with suppress(OSError), socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as kernel:
        hosts, ports, *_ = zip(sock.getpeername(), sock.getsockname(), strict=True)
        ends = (*map(socket.htons, ports), *(socket.inet_pton(sock.family, each) for each in hosts))
        header = (_QUESTION.size, _BY_FAMILY, 1, sock.family, socket.IPPROTO_TCP)
        kernel.send(_QUESTION.pack(*header, *ends, -1))
        kind, state, num_queued = _ANSWER.unpack_from(kernel.recv(4096))
        return int(num_queued) if (kind, state) == (_BY_FAMILY, _ESTABLISHED) else 0
    return 0
