"""The gateway's entry point."""

import asyncio
import json
import logging
import logging.config
import os
import signal
import socket
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial

from despina.clock import AwakeEventLoop
from despina.errors import SetupError
from despina_gateway import listening
from despina_gateway.settings import GatewaySettings, Plan

logger = logging.getLogger(__name__)


def run(plan: Plan, *, is_child: bool = False) -> None:
    """Serves until SIGTERM or SIGINT; a child also stops when its parent's pipe is closed."""
    # tritonclient imports NumPy, whose threads would spin while the model is trying to load.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    settings = plan.settings
    configure_logging(settings)
    # Only a process that serves pays for importing the application.
    if settings.api_server_count > 1 and not plan.worker:
        from despina_gateway.workers import serve
    else:
        from despina_gateway.server import serve

    with _sockets(plan) as sockets:
        if not is_child:
            logger.info("Listening on %s.", settings.uds or listening.url_of(settings))
        with asyncio.Runner(loop_factory=AwakeEventLoop) as runner:
            runner.run(_until_stopped(partial(serve, plan, sockets), is_child))


def configure_logging(settings: GatewaySettings) -> None:
    if settings.log_config_file is None:
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
        logging.getLogger("despina_gateway").setLevel(settings.log_level.upper())
        return
    try:
        config = json.loads(settings.log_config_file.read_bytes())
        logging.config.dictConfig({"disable_existing_loggers": False, **config})
    except (OSError, ValueError, TypeError) as error:
        raise SetupError(f"Cannot use {settings.log_config_file} for logging: {error}") from error


@contextmanager
def _sockets(plan: Plan) -> Iterator[list[socket.socket]]:
    if plan.worker:
        yield [socket.socket(fileno=fd) for fd in plan.worker.socket_fds]
        return
    sockets = listening.open_sockets(plan.settings)
    try:
        yield sockets
    finally:
        listening.close_sockets(plan.settings, sockets)


async def _until_stopped(serve: Callable[[asyncio.Event], Awaitable[None]], is_child: bool) -> None:
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()

    def on_parent_gone() -> None:
        loop.remove_reader(sys.stdin)
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    if is_child:
        loop.add_reader(sys.stdin, on_parent_gone)
    await serve(stop)
