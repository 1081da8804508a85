"""How a supervisor reads the `Status` of the models in its Triton, with no inference.

Triton would count a call for it as a successful request. So each decoder and embedder connects to
the supervisor as it loads, says its name, and then answers every message with its status. It
sends one more as it is unloaded, so that none of its counts is lost.
"""

import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

from despina.clock import awake
from despina.protocol.replies import Report, Status, combined

#: Holds the supervisor's address, in Triton's environment.
ADDRESS_VARIABLE = "_DESPINA_STATUS_LINE"

_POLL_SECONDS = 1.0


class StatusLine:
    """A model's end. In a Triton that has no supervisor, it does nothing."""

    def __init__(self, name: str, status: Callable[[], Status]) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._thread = threading.Thread(target=self._answer, args=(status,), daemon=True)
        if address := os.environ.get(ADDRESS_VARIABLE):
            self._socket.connect(address)
            self._line = Connection(os.dup(self._socket.fileno()))
            self._line.send_bytes(name.encode())
            self._thread.start()

    def close(self) -> None:
        with self._socket:
            if self._thread.is_alive():
                self._socket.shutdown(socket.SHUT_RD)
                self._thread.join()

    def _answer(self, status: Callable[[], Status]) -> None:
        with self._line as line, suppress(OSError):
            with suppress(EOFError):
                while line.recv_bytes():
                    line.send_bytes(status().model_dump_json().encode())
            line.send_bytes(status().model_dump_json().encode())


@dataclass(eq=False)
class _Caller:
    line: Connection
    name: str | None = None
    latest: Status | None = None
    #: A question that timed out is still answered, before the next one.
    num_unanswered: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def ask(self, deadline: float) -> Status:
        """Raises `EOFError` or `ConnectionError` once the model has gone."""
        # Another thread may be waiting for a frozen model, with a far later deadline.
        while not self.lock.acquire(timeout=_wait_before(deadline)):
            _check(deadline)
        try:
            # Questions to a frozen model must not pile up, or the next send would block.
            if self.num_unanswered < 2:
                self.num_unanswered += 1
                with suppress(ConnectionError):  # Its last status is still to be read.
                    self.line.send_bytes(b"?")
            while self.num_unanswered or self.line.poll():
                if self.line.poll(_wait_before(deadline)):
                    self.latest = Status.model_validate_json(self.line.recv_bytes())
                    self.num_unanswered = max(0, self.num_unanswered - 1)
                else:
                    _check(deadline)
            assert self.latest
            return self.latest
        finally:
            self.lock.release()


def _wait_before(deadline: float) -> float:
    """Short, so that a time for which we were all frozen does not count."""
    return min(max(deadline - awake(), 0), _POLL_SECONDS)


def _check(deadline: float) -> None:
    if awake() >= deadline:
        raise TimeoutError("timed out")


class Switchboard:
    """The supervisor's end, which threads may share. No other user may enter `folder`."""

    def __init__(self, folder: Path) -> None:
        self.address = str(folder / "status")
        self._listener = socket.create_server(
            self.address, family=socket.AF_UNIX, backlog=socket.SOMAXCONN
        )
        self._listener.setblocking(False)
        self._callers: list[_Caller] = []
        #: What the models that have gone had counted, by name and version.
        self._departed: dict[tuple[str, str], Status] = {}
        self._lock = threading.Lock()

    def statuses(self, name: str, timeout: float) -> list[Status]:
        """One for each living version of a model, in the order of loading. May time out."""
        deadline = awake() + timeout
        answers = (self._ask(each, deadline) for each in self._named_callers() if each.name == name)
        return [status for status in answers if status]

    def reports(self, timeout: float) -> list[Report]:
        """One for each version that has ever been loaded. A silent one does not count as loaded."""
        deadline, callers, answered = awake() + timeout, self._named_callers(), set()

        def ask(caller: _Caller) -> None:
            with suppress(TimeoutError):
                self._ask(caller, deadline)
                answered.add(caller)

        with ThreadPoolExecutor(len(callers) or 1) as threads:  # None waits behind a frozen one.
            list(threads.map(ask, callers))
        with self._lock:
            loads = {key: [status] for key, status in self._departed.items()}
            live = set()
            for caller in self._callers:
                if caller.name and (status := caller.latest):
                    loads.setdefault(key := (caller.name, status.version), []).append(status)
                    live |= {key} if caller in answered else set()
        return [
            Report(name=key[0], is_loaded=key in live, status=combined(statuses))
            for key, statuses in loads.items()
        ]

    def close(self) -> None:
        with self._lock:
            self._listener.close()
            self._callers.clear()

    def _ask(self, caller: _Caller, deadline: float) -> Status | None:
        try:
            return caller.ask(deadline)
        except (EOFError, ConnectionError):
            with self._lock:
                if caller in self._callers:
                    self._callers.remove(caller)
                    self._keep_counts(caller)
            return None

    def _keep_counts(self, caller: _Caller) -> None:
        if caller.name and (last := caller.latest):
            key = caller.name, last.version
            earlier = [self._departed[key]] if key in self._departed else []
            self._departed[key] = combined([*earlier, last.counts_only()])

    def _named_callers(self) -> list[_Caller]:
        with self._lock:
            with suppress(OSError):  # Nobody else is waiting, or the listener is closed.
                while True:
                    self._callers.append(_Caller(Connection(self._listener.accept()[0].detach())))
            for caller in self._callers.copy():
                try:
                    if caller.name is None and caller.line.poll():
                        caller.name = caller.line.recv_bytes().decode()
                except (EOFError, OSError):
                    self._callers.remove(caller)
            return [caller for caller in self._callers if caller.name]
