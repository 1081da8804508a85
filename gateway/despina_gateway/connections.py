"""Accepts as many connections as the process has files for, and drops those that do nothing."""

import asyncio
import logging
import math
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from aiohttp import hdrs, web
from aiohttp.abc import AbstractStreamWriter
from aiohttp.typedefs import Handler

from despina.clock import awake
from despina.machine import raise_open_file_limit
from despina_gateway.socket_progress import (
    ReadingProgress,
    num_arrived_bytes,
    num_unsent_bytes,
    tcp_progress,
)

logger = logging.getLogger(__name__)

#: For Triton's channel, the log, the stored responses and the images that are being fetched.
_RESERVED_FILES = 96
_RETRY_SECONDS = 0.05
#: A connection that was used since may have its next request on the way.
_GRACE_SECONDS = 3.0
#: A busy client opens all its connections before it sends on any.
_FIRST_GRACE_SECONDS = 10.0
#: Time is counted in sweeps, so that a gateway which was itself paused blames no client.
_SWEEPS_PER_TIMEOUT = 8


def connection_limit(files_for_each: int) -> int:
    num_files = raise_open_file_limit()
    return max(num_files - _RESERVED_FILES, num_files // 2) // files_for_each


@dataclass
class _Connection:
    sock: socket.socket
    idle_since: float
    #: None during the TLS handshake.
    transport: asyncio.Transport | None = None
    #: That of its latest request.
    writer: AbstractStreamWriter | None = None
    is_busy: bool = False
    num_read_bytes: int = 0
    num_stalled_sweeps: int = 0

    @property
    def is_in_use(self) -> bool:
        return self.is_busy or num_unsent_bytes(self.sock) > 0

    @property
    def is_idle(self) -> bool:
        return not self.is_in_use and not num_arrived_bytes(self.sock)

    def has_stalled(self) -> bool:
        """Counts one sweep. Between two requests it is `--keep-alive-timeout` that applies."""
        is_stuck = self.writer is None
        if self.writer and self.transport and self.is_in_use:
            # A Unix socket tells only that it is full, which it soon is.
            num_held = self.transport.get_write_buffer_size()
            written = ReadingProgress(self.writer.output_size - num_held, num_held > 0)
            progress = tcp_progress(self.sock) or written
            is_stuck = progress.has_unread and progress.num_read_bytes <= self.num_read_bytes
            self.num_read_bytes = max(self.num_read_bytes, progress.num_read_bytes)
        self.num_stalled_sweeps = self.num_stalled_sweeps + 1 if is_stuck else 0
        return self.num_stalled_sweeps > _SWEEPS_PER_TIMEOUT

    def drop(self) -> None:
        if self.transport:
            self.transport.abort()
        else:
            with suppress(OSError):
                self.sock.shutdown(socket.SHUT_RDWR)


class Connections:
    """At the limit, idle connections make room, and newcomers wait in the kernel's backlog."""

    def __init__(self, limit: int, stall_timeout: float) -> None:
        self._limit = limit
        self._stall_timeout = stall_timeout
        self._was_full_at = -math.inf
        #: By file descriptor, so a new connection takes the place of a closed one.
        self._by_fd: dict[int, _Connection] = {}

    def watch(self, app: web.Application) -> None:
        app.middlewares.insert(0, self._track)
        app.on_response_prepare.append(self._close_if_full)

    async def accept(
        self,
        listener: socket.socket,
        server: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
    ) -> None:
        """Until it is cancelled, and then closes the listener."""
        listener.setblocking(False)
        handshakes: set[asyncio.Task[None]] = set()
        with listener:
            while True:
                await self._wait_for_room()
                try:
                    sock, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError as error:
                    logger.debug("Cannot accept a connection just now: %s", error)
                    await asyncio.sleep(_RETRY_SECONDS)
                    continue
                connection = self._by_fd[sock.fileno()] = _Connection(sock, awake())
                handshakes.add(task := asyncio.create_task(_open(connection, server, tls)))
                task.add_done_callback(handshakes.discard)

    async def drop_stalled(self) -> None:
        """For ever. A client that sends no request, or reads no reply, would keep its place."""
        while True:
            await asyncio.sleep(self._stall_timeout / _SWEEPS_PER_TIMEOUT)
            stalled = [each for each in self._open_ones() if each.has_stalled()]
            if num_readers := sum(connection.is_in_use for connection in stalled):
                message = "Dropped %d clients that read nothing for %g seconds."
                logger.warning(message, num_readers, self._stall_timeout)
            for connection in stalled:
                connection.drop()

    def drop_all(self) -> None:
        for connection in self._open_ones():
            connection.drop()

    async def _close_if_full(self, _: web.Request, response: web.StreamResponse) -> None:
        if awake() < self._was_full_at + _GRACE_SECONDS:
            response.force_close()
            response.headers[hdrs.CONNECTION] = "close"

    @web.middleware
    async def _track(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        sock = request.get_extra_info("socket")
        if (connection := self._by_fd.get(sock.fileno() if sock else -1)) is None:
            return await handler(request)
        connection.transport, connection.writer = request.transport, request.writer
        connection.is_busy, connection.num_stalled_sweeps, connection.num_read_bytes = True, 0, 0
        try:
            return await handler(request)
        finally:
            connection.is_busy, connection.idle_since = False, awake()

    async def _wait_for_room(self) -> None:
        while len(self._by_fd) >= self._limit and len(held := self._open_ones()) >= self._limit:
            self._was_full_at = awake()
            spare = sorted(filter(self._is_spare, held), key=lambda each: each.idle_since)
            await asyncio.sleep(_RETRY_SECONDS)
            # A request that had been read, but not yet handled, has shown itself by now.
            for connection in filter(self._is_spare, spare[: 1 + self._limit // 8]):
                connection.drop()

    def _is_spare(self, connection: _Connection) -> bool:
        grace = _GRACE_SECONDS if connection.writer else _FIRST_GRACE_SECONDS
        return awake() > connection.idle_since + grace and connection.is_idle

    def _open_ones(self) -> list[_Connection]:
        self._by_fd = {fd: each for fd, each in self._by_fd.items() if each.sock.fileno() == fd}
        return list(self._by_fd.values())


async def _open(
    connection: _Connection, server: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None
) -> None:
    loop = asyncio.get_running_loop()
    with suppress(OSError):  # A handshake that fails has closed its socket.
        connection.transport, _ = await loop.connect_accepted_socket(
            server, connection.sock, ssl=tls
        )
