"""The gateway as a child process."""

import http.client
import os
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from urllib.parse import urlsplit

from despina.clock import awake
from despina.supervisor.processes import Child
from despina.supervisor.scratch import ScratchFolder
from despina_gateway.listening import url_of
from despina_gateway.settings import GatewaySettings, Plan

#: Beyond the time that it gives its requests.
_SECONDS_TO_EXIT = 5


class Gateway:
    name = "The gateway"

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._child: Child | None = None
        self._scratch: ScratchFolder | None = None
        self._cleanup = ExitStack()

    def start(self) -> None:
        """Returns at once: it gets ready while Triton loads the models."""
        command = [sys.executable, "-P", "-m", "despina_gateway"]
        # In a folder of ours, its temporary files go even when it is killed.
        self._scratch = self._cleanup.enter_context(ScratchFolder())
        environment = os.environ | {"TMPDIR": str(self._scratch.path), "OPENBLAS_NUM_THREADS": "1"}
        self._child = Child(command, stdin=subprocess.PIPE, env=environment)
        self._cleanup.callback(self._child.stop)
        assert self._child.process.stdin
        with suppress(BrokenPipeError):
            self._child.process.stdin.write(self._plan.as_line())
            self._child.process.stdin.flush()

    def fault(self) -> str | None:
        assert self._child and self._scratch
        self._scratch.check()
        return self._child.cause_of_death()

    def drain(self, deadline: float) -> None:
        assert self._child
        self._child.ask_to_stop()
        self._child.stop(patience=deadline - awake() + _SECONDS_TO_EXIT)

    def kill(self) -> None:
        self._cleanup.close()

    def is_ready(self) -> bool:
        settings = self._plan.settings
        try:
            with closing(http.client.HTTPConnection("localhost")) as connection:
                connection.sock = _connect(settings)
                if settings.ssl_cert_reqs == ssl.CERT_REQUIRED:
                    return True  # We have no client certificate with which to ask for more.
                if settings.ssl_certfile:
                    connection.sock = _trusting_context().wrap_socket(connection.sock)
                connection.request("GET", "/health")
                return connection.getresponse().status == http.HTTPStatus.OK
        except (OSError, http.client.HTTPException):
            return False


def _connect(settings: GatewaySettings) -> socket.socket:
    if not settings.uds:
        return socket.create_connection((urlsplit(url_of(settings)).hostname, settings.port), 5)
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(5)
    try:
        client.connect(str(settings.uds))
    except OSError:
        client.close()
        raise
    return client


def _trusting_context() -> ssl.SSLContext:
    """The peer is our own child, and its certificate names a public host."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context
