"""Runs a library on untrusted input, in a process of its own and under limits.

On a thread it could hold the GIL for seconds, overflow the stack or crash, and nothing could stop
it. A process serves one task at a time, and is kept for the next unless its task was cut off.
"""

import math
import os
import resource
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, ParamSpec, TypeVar

from despina.errors import RequestError, cancelled

_P = ParamSpec("_P")
_T = TypeVar("_T")

#: As many as read recordings at once, since starting one costs more than most tasks do.
_MAX_IDLE_WORKERS = 4
_MAX_IDLE_SECONDS = 600
_POLL_SECONDS = 0.05

_is_wanted: ContextVar[Callable[[], bool]] = ContextVar("is_wanted", default=lambda: True)


class ProcessLimits(NamedTuple):
    cpu_seconds: int
    memory_bytes: int
    stack_bytes: int = 8 * 2**20


class OverLimit(Exception):
    """The task's process has died, as it does at a limit."""


@contextmanager
def while_wanted(is_wanted: Callable[[], bool]) -> Iterator[None]:
    """This thread's tasks are cut off, and raise `cancelled`, once `is_wanted` says no."""
    token = _is_wanted.set(is_wanted)
    try:
        yield
    finally:
        _is_wanted.reset(token)


def stop_unless_wanted() -> None:
    if not _is_wanted.get()():
        raise cancelled()


def isolated(
    limits: ProcessLimits, task: Callable[_P, Iterable[_T]], *args: _P.args, **kwargs: _P.kwargs
) -> Iterator[_T]:
    """What the task yields, as it is asked for. A `RequestError` that it raises is raised here."""
    stop_unless_wanted()
    worker, is_done = _Worker.take(), False
    try:
        worker.pipe.send((tuple(limits), task, args, kwargs))
        while not is_done:
            while not worker.pipe.poll(_POLL_SECONDS):
                stop_unless_wanted()
            kind, value = worker.pipe.recv()
            is_done = kind != "item"
            if kind == "item":
                yield value
            elif kind == "refusal":
                raise RequestError(*value)
            elif kind == "fault":
                raise RuntimeError(value)
    except (EOFError, ConnectionError):
        if (status := worker.process.wait()) >= 0:
            raise RuntimeError(f"A helper process has exited with status {status}.") from None
        raise OverLimit from None
    finally:
        worker.rest() if is_done else worker.stop()


class _Worker:
    _idle: "dict[_Worker, threading.Timer]" = {}  # noqa: RUF012
    _lock = threading.Lock()

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            )
        self.pipe = Connection(ours.detach())

    @classmethod
    def take(cls) -> "_Worker":
        with cls._lock:
            while cls._idle:
                worker, timer = cls._idle.popitem()
                timer.cancel()
                if worker.process.poll() is None:
                    return worker
        return cls()

    def rest(self) -> None:
        with self._lock:
            if len(self._idle) < _MAX_IDLE_WORKERS:
                timer = self._idle[self] = threading.Timer(_MAX_IDLE_SECONDS, self._retire)
                timer.daemon = True
                timer.start()
                return
        self.stop()

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.pipe.close()

    def _retire(self) -> None:
        with self._lock:
            if self._idle.pop(self, None):
                self.stop()


def _serve(pipe: Connection) -> None:
    """The worker's side. It ends with its parent, whose end of the pipe then closes."""
    _set_limit(resource.RLIMIT_CORE, 0)
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            (cpu_seconds, memory_bytes, stack_bytes), *call = pipe.recv()
            _set_limit(resource.RLIMIT_CPU, math.ceil(time.process_time()) + cpu_seconds)
            _set_limit(resource.RLIMIT_DATA, memory_bytes)
            threading.stack_size(stack_bytes)
            thread = threading.Thread(target=_perform, args=[pipe, *call], daemon=True)
            del call
            thread.start()
            thread.join()


def _perform(pipe: Connection, task: Callable[..., Iterable[Any]], args: Any, kwargs: Any) -> None:
    ending: tuple[str, object] = ("end", None)
    try:
        for item in task(*args, **kwargs):
            pipe.send(("item", item))
    except RequestError as error:
        ending = ("refusal", (error.code, error.message, error.param))
    except BaseException as error:  # Rust's panics are not Exceptions.
        ending = ("fault", repr(error))
    with suppress(ConnectionError):
        pipe.send(ending)


def _set_limit(kind: int, value: int) -> None:
    _, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (value if hard == resource.RLIM_INFINITY else min(value, hard), hard))


if __name__ == "__main__":
    _serve(Connection(sys.stdin.fileno()))
