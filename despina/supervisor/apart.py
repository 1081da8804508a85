"""Work in a process of its own, which takes its libraries and its memory with it when it ends."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar, cast

from despina.errors import SetupError, describe_failure
from despina.supervisor.memory import MemoryWatch, own_bytes
from despina.supervisor.processes import Watchdog, ending_of

Result = TypeVar("Result")
Tell = Callable[[Any], None]

_SECONDS_TO_TIDY_UP = 5
_POLL_SECONDS = 0.2


def run_apart(
    work: Callable[[Tell], Result],
    title: str,
    on_news: Tell = lambda _: None,
    is_wanted: Callable[[], bool] = lambda: True,
    on_memory: Callable[[int], None] = lambda _: None,
) -> Result:
    """Every failure is a `SetupError`. What `work` tells its argument reaches `on_news`.

    `on_memory` is told the process's bytes several times a second, and may raise to end it.
    """
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    # As a daemon it is ended when we exit, and not waited for.
    worker = context.Process(target=_report, args=(sender, work), daemon=True)
    memory = MemoryWatch()
    with ExitStack() as silence:  # A fork amid a log line would find stderr locked for ever.
        for handler in logging.root.handlers:
            handler.acquire()
            silence.callback(handler.release)
        worker.start()
    sender.close()
    watchdog = Watchdog('kill -s KILL "$1"', str(worker.pid))
    try:
        while is_wanted():
            on_memory(own_bytes(worker.pid))
            match receiver.recv() if receiver.poll(_POLL_SECONDS) else None:
                case "news", news:
                    on_news(news)
                case "result", result:
                    return cast(Result, result)
                case "failure", error:
                    raise error
        raise SetupError(f"{title} was stopped, since nobody waited for it.")
    except EOFError:
        worker.join()
        raise SetupError(memory.explain(f"{title} {ending_of(worker.exitcode or 0)}")) from None
    finally:
        worker.terminate()
        with suppress(EOFError):  # The pipe closes when the worker has ended.
            while receiver.poll(_SECONDS_TO_TIDY_UP):
                receiver.recv_bytes()
        watchdog.finish()
        worker.join()
        receiver.close()


def _report(sender: Connection, work: Callable[[Tell], object]) -> None:
    # Our parent passes these on as SIGTERM, and a second interruption would cut the tidying short.
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    _let_go_of_descriptors(but=sender.fileno())
    lock = threading.Lock()

    def send(kind: str, value: object) -> None:
        with lock:
            sender.send((kind, value))

    with suppress(KeyboardInterrupt):
        try:
            outcome = "result", work(lambda news: send("news", news))
        except Exception as error:
            failure = error if isinstance(error, SetupError) else None
            outcome = "failure", failure or SetupError(describe_failure(error))
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        send(*outcome)


def _let_go_of_descriptors(but: int) -> None:
    """A copy here would keep the parent's locks held, and its sockets and watchdogs waiting."""
    inherited = {int(path.name) for path in Path("/proc/self/fd").iterdir()} - {0, 1, 2, but}
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in inherited - {nothing}:
        os.dup2(nothing, descriptor)  # Not closed, since objects that own them are still here.
