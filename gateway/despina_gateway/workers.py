"""`--api-server-count`: several gateway processes that accept from the same sockets."""

import asyncio
import os
import socket
import sys
import tempfile
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from pathlib import Path

from despina.errors import SetupError
from despina_gateway.listening import open_unix_socket
from despina_gateway.settings import METRICS_DIR_VARIABLE, Plan, Worker

_PRIMARY_SOCKET = "primary.sock"


async def serve(plan: Plan, sockets: list[socket.socket], stop: asyncio.Event) -> None:
    """If one process dies they all stop, and whatever supervises the gateway starts it again."""
    with tempfile.TemporaryDirectory(prefix="despina-gateway-") as folder:
        processes = await _start_all(plan, sockets, Path(folder))
        exits = [asyncio.create_task(process.wait()) for process in processes]
        stopping = asyncio.create_task(stop.wait())
        cleaned = asyncio.create_task(_wait_for_removal(Path(folder)))
        await asyncio.wait([stopping, cleaned, *exits], return_when=asyncio.FIRST_COMPLETED)
        for process in processes:
            with suppress(ProcessLookupError):
                process.terminate()
        statuses = await asyncio.gather(*exits)
        was_cleaned = cleaned.done()
    if was_cleaned:
        raise SetupError(f"The gateway's processes share {folder}, and its files were removed.")
    if not stop.is_set():
        raise SetupError(f"A gateway process has died. The exit statuses were {statuses}.")


async def _wait_for_removal(folder: Path) -> None:
    """A cleaner may take the socket and the metrics, and only a start makes them."""
    while (folder / _PRIMARY_SOCKET).exists():
        await asyncio.sleep(1)


async def _start_all(plan: Plan, sockets: list[socket.socket], folder: Path) -> list[Process]:
    primary_socket = folder / _PRIMARY_SOCKET
    processes = []
    with open_unix_socket(primary_socket) as private:
        for index in range(plan.settings.api_server_count):
            worker = Worker(
                socket_fds=[listener.fileno() for listener in sockets],
                primary_socket=primary_socket,
                primary_fd=private.fileno() if index == 0 else None,
            )
            processes.append(await _start(plan, worker, folder))
    # A copy that stayed open here would queue connections while the workers drain.
    for listener in sockets:
        listener.close()
    return processes


async def _start(plan: Plan, worker: Worker, folder: Path) -> Process:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "despina_gateway"),
        stdin=PIPE,
        pass_fds=[*worker.socket_fds, *([worker.primary_fd] if worker.primary_fd else [])],
        env={**os.environ, METRICS_DIR_VARIABLE: str(folder)},
    )
    assert process.stdin
    process.stdin.write(plan.model_copy(update={"worker": worker}).as_line())
    return process
