"""One gateway process: serves until it is told to stop, then drains."""

import asyncio
import logging
import socket
import ssl

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.log import server_logger

from despina_gateway.app import create_app
from despina_gateway.connections import Connections, connection_limit
from despina_gateway.listening import tls_context
from despina_gateway.registry import Registry
from despina_gateway.settings import Plan

#: After the drain, how long handlers get to tell their clients that they were cut short.
_FAREWELL_SECONDS = 1.0


async def serve(plan: Plan, sockets: list[socket.socket], stop: asyncio.Event) -> None:
    server_logger.addFilter(_is_our_fault)
    settings = plan.settings
    # A request that is passed on to the first process takes a second socket.
    limit = connection_limit(files_for_each=1 if plan.is_primary else 2)
    connections = Connections(limit, settings.stalled_reader_timeout)
    registry = Registry(settings)
    try:
        connections.watch(app := create_app(plan, registry))
        runner = web.AppRunner(
            app,
            handler_cancellation=True,
            access_log=None,
            keepalive_timeout=settings.keep_alive_timeout,
            shutdown_timeout=settings.shutdown_timeout + _FAREWELL_SECONDS,
        )
        listeners: dict[socket.socket, ssl.SSLContext | None]
        listeners = dict.fromkeys(sockets, tls_context(settings))
        if plan.worker and plan.is_primary:
            listeners[socket.socket(fileno=plan.worker.primary_fd)] = None
        await runner.setup()
        assert runner.server
        async with asyncio.TaskGroup() as tasks:
            sweeper = tasks.create_task(connections.drop_stalled())
            acceptors = [
                tasks.create_task(connections.accept(listener, runner.server, tls))
                for listener, tls in listeners.items()
            ]
            await stop.wait()
            for acceptor in acceptors:
                acceptor.cancel()
            await _drain(runner, registry, connections, settings.shutdown_timeout)
            sweeper.cancel()
    finally:
        await registry.close()


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a malformed request with a traceback and its bytes, which may hold a key."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


async def _drain(
    runner: web.AppRunner, registry: Registry, connections: Connections, timeout: float
) -> None:
    """Lets requests finish. Those that cannot end with a proper error."""
    cleanup = asyncio.create_task(runner.cleanup())
    await asyncio.wait([cleanup], timeout=timeout)
    registry.interrupt()
    await asyncio.wait([cleanup], timeout=_FAREWELL_SECONDS)
    connections.drop_all()
    await cleanup
