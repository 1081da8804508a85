"""How a supervisor reads the `Status` of the models in its Triton, with no inference.

Triton would count a call for it as a successful request. So each decoder and embedder connects to
the supervisor as it loads, says its name, and then answers every message with its status.
"""

import os
import secrets
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

from despina.clock import awake
from despina.protocol.replies import Status

#: Holds the supervisor's address, in Triton's environment.
ADDRESS_VARIABLE = "_DESPINA_STATUS_LINE"

_POLL_SECONDS = 1.0


class StatusLine:
    """A model's end. In a Triton that has no supervisor, it does nothing."""

    def __init__(self, name: str, status: Callable[[], Status]) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        if address := os.environ.get(ADDRESS_VARIABLE):
            self._socket.connect(f"\0{address}")
            line = Connection(os.dup(self._socket.fileno()))
            line.send_bytes(name.encode())
            threading.Thread(target=_answer, args=(line, status), daemon=True).start()

    def close(self) -> None:
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


def _answer(line: Connection, status: Callable[[], Status]) -> None:
    with line, suppress(EOFError, OSError):
        while True:
            line.recv_bytes()
            line.send_bytes(status().model_dump_json().encode())


@dataclass(eq=False)
class _Caller:
    line: Connection
    name: str | None = None
    #: A question that timed out is still answered, before the next one.
    num_unanswered: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def ask(self, deadline: float) -> Status:
        with self.lock:
            self.line.send_bytes(b"?")
            self.num_unanswered += 1
            while self.num_unanswered:
                if self.line.poll(min(max(deadline - awake(), 0), _POLL_SECONDS)):
                    answer = self.line.recv_bytes()
                    self.num_unanswered -= 1
                elif awake() >= deadline:
                    raise TimeoutError("timed out")
            return Status.model_validate_json(answer)


class Switchboard:
    """The supervisor's end, which threads may share.

    Its socket is abstract, so that no cleaner of temporary files can remove it.
    """

    def __init__(self) -> None:
        self.address = f"despina-{secrets.token_hex(16)}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{self.address}")
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._callers: list[_Caller] = []
        self._lock = threading.Lock()

    def statuses(self, name: str, timeout: float) -> list[Status]:
        """One for each living version of a model, in the order of loading. May time out."""
        deadline, statuses = awake() + timeout, []
        for caller in self._callers_named(name):
            try:
                statuses.append(caller.ask(deadline))
            except (EOFError, ConnectionError):
                with self._lock, suppress(ValueError):
                    self._callers.remove(caller)
        return statuses

    def close(self) -> None:
        with self._lock:
            self._listener.close()
            self._callers.clear()

    def _callers_named(self, name: str) -> list[_Caller]:
        with self._lock:
            with suppress(OSError):  # Nobody else is waiting, or the listener is closed.
                while True:
                    self._admit(self._listener.accept()[0])
            for caller in self._callers.copy():
                try:
                    if caller.name is None and caller.line.poll():
                        caller.name = caller.line.recv_bytes().decode()
                except (EOFError, OSError):
                    self._callers.remove(caller)
            return [caller for caller in self._callers if caller.name == name]

    def _admit(self, peer: socket.socket) -> None:
        """An abstract socket has no permissions, so other users are turned away here."""
        with peer:
            credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            _, user, _ = struct.unpack("iII", credentials)
            if user == os.geteuid():
                self._callers.append(_Caller(Connection(peer.detach())))
