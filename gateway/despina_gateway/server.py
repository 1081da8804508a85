"""One gateway process: serves until it is told to stop, then drains."""

import asyncio
import logging
import socket
import time

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.log import server_logger

from despina_gateway.app import create_app
from despina_gateway.listening import BACKLOG, tls_context
from despina_gateway.registry import Registry
from despina_gateway.settings import Plan

logger = logging.getLogger(__name__)

#: After the drain, how long handlers get to tell their clients that they were cut short.
_FAREWELL_SECONDS = 1.0
_SWEEPS_PER_TIMEOUT = 4
#: A stalled stream still gains its keep-alive comments, but less than this between two sweeps.
_KEEP_ALIVE_BYTES = 1024


async def serve(plan: Plan, sockets: list[socket.socket], stop: asyncio.Event) -> None:
    server_logger.addFilter(_is_our_fault)
    registry = Registry(plan.settings, plan.catalogue)
    try:
        runner = web.AppRunner(
            create_app(plan, registry),
            handler_cancellation=True,
            access_log=None,
            shutdown_timeout=plan.settings.shutdown_timeout + _FAREWELL_SECONDS,
        )
        await _listen(runner, plan, sockets)
        assert runner.server
        sweeper = asyncio.create_task(
            _drop_stalled_readers(runner.server, plan.settings.stalled_reader_timeout)
        )
        await stop.wait()
        await _drain(runner, registry, plan.settings.shutdown_timeout)
        sweeper.cancel()
    finally:
        await registry.close()


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a malformed request with a traceback and its bytes, which may hold a key."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


async def _listen(runner: web.AppRunner, plan: Plan, sockets: list[socket.socket]) -> None:
    tls = tls_context(plan.settings)
    await runner.setup()
    for listener in sockets:
        await web.SockSite(runner, listener, ssl_context=tls, backlog=BACKLOG).start()
    if plan.worker and plan.is_primary:
        await web.SockSite(runner, socket.socket(fileno=plan.worker.primary_fd)).start()


async def _drain(runner: web.AppRunner, registry: Registry, timeout: float) -> None:
    """Stops listening and lets requests finish. Those that cannot end with a proper error."""
    cleanup = asyncio.create_task(runner.cleanup())
    await asyncio.wait([cleanup], timeout=timeout)
    registry.interrupt()
    await asyncio.wait([cleanup], timeout=_FAREWELL_SECONDS)
    for transport in _transports(runner.server):
        transport.abort()
    await cleanup


async def _drop_stalled_readers(server: web.Server, timeout: float) -> None:
    """Disconnects clients whose unsent bytes have not moved for `timeout` seconds.

    Their handlers would otherwise wait for ever, each holding its reply and its model.
    """
    unsent: dict[asyncio.Transport, tuple[int, float]] = {}
    while True:
        await asyncio.sleep(timeout / _SWEEPS_PER_TIMEOUT)
        now, earlier, unsent = time.monotonic(), unsent, {}
        for transport in _transports(server):
            num_bytes = transport.get_write_buffer_size()
            earlier_bytes, since = earlier.get(transport, (0, now))
            if not num_bytes or not 0 <= num_bytes - earlier_bytes < _KEEP_ALIVE_BYTES:
                unsent[transport] = (num_bytes, now)
            elif now - since < timeout:
                unsent[transport] = (num_bytes, since)
            else:
                logger.warning("Dropped a client that read nothing for %g seconds.", timeout)
                transport.abort()


def _transports(server: web.Server | None) -> list[asyncio.Transport]:
    connections = server.connections if server else []
    return [connection.transport for connection in connections if connection.transport]
