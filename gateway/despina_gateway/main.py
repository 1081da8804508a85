"""The gateway's entry point."""

import asyncio
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable, Coroutine

from despina_gateway import listening
from despina_gateway.settings import Plan

logger = logging.getLogger(__name__)

_Serve = Callable[[Plan, list[socket.socket], asyncio.Event], Coroutine[None, None, None]]


def run(plan: Plan, *, is_child: bool = False) -> None:
    """Serves until SIGTERM or SIGINT; a child also stops when its parent's pipe is closed."""
    # tritonclient imports NumPy, whose threads would spin while the model is trying to load.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from despina_gateway import server, workers
    from despina_gateway.observability.logs import configure_logging

    settings = plan.settings
    configure_logging(settings)
    if plan.worker:
        sockets = [socket.socket(fileno=fd) for fd in plan.worker.socket_fds]
        asyncio.run(_until_stopped(server.serve, plan, sockets, is_child))
        return
    sockets = listening.open_sockets(settings)
    try:
        if not is_child:
            logger.info("Listening on %s.", settings.uds or listening.url_of(settings))
        serve = workers.serve if settings.api_server_count > 1 else server.serve
        asyncio.run(_until_stopped(serve, plan, sockets, is_child))
    finally:
        listening.close_sockets(settings, sockets)


async def _until_stopped(
    serve: _Serve, plan: Plan, sockets: list[socket.socket], is_child: bool
) -> None:
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()

    def on_parent_gone() -> None:
        loop.remove_reader(sys.stdin)
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    if is_child:
        loop.add_reader(sys.stdin, on_parent_gone)
    await serve(plan, sockets, stop)
