"""The guard: a process that stands between TCP and Triton's private sockets.

Triton cannot check a list of keys, nor tell a model which key called, and it has one HTTP listener,
which the supervisor needs for itself. So the guard serves the HTTP and metrics ports when they are
asked for, and the gRPC port when there is a key. It covers every model, whoever wrote it.
"""

import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from despina.errors import SetupError
from despina.supervisor.processes import Child
from despina.supervisor.settings import TritonSettings

REFUSAL = "The API key is missing or wrong. Send it as 'authorization: Bearer KEY'."


@dataclass(frozen=True)
class Sockets:
    """Where Triton listens, in folders that only this user can enter."""

    folder: Path
    #: Triton adds a colon and its gRPC port to this.
    grpc: Path

    @property
    def http(self) -> Path:
        return self.folder / "http"

    @property
    def metrics(self) -> Path:
        return self.folder / "metrics"


class Orders(BaseModel):
    """They travel on standard input, since they hold the keys."""

    settings: TritonSettings
    sockets: Sockets
    relays_grpc: bool


class Guard(Child):
    """It starts beside Triton, and takes its ports when it is told to `open`."""

    def __init__(self) -> None:
        command = [sys.executable, "-P", "-m", __name__]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def open(self, orders: Orders) -> None:
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):
            print(orders.model_dump_json(), file=self.process.stdin, flush=True)
        with self.process.stdout as answers:
            answer = answers.readline().strip()
        if answer != "open":
            raise SetupError(f"Triton's ports could not be opened: {answer or 'the guard died'}.")
