"""A replica's `/health` for the proxy, and its `/metrics` for an autoscaler.

Triton's own health route calls a dead decoder ready, and cannot say that it is draining.
"""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from despina.supervisor.decoders import Decoders, State

_STATUSES = {
    State.DOWN: HTTPStatus.SERVICE_UNAVAILABLE,
    State.SERVING: HTTPStatus.OK,
    # This is how HAProxy is told to send nothing new.
    State.DRAINING: HTTPStatus.NOT_FOUND,
}
_METRICS = """\
# HELP despina_queue_depth Requests that are running or waiting on this replica.
# TYPE despina_queue_depth gauge
despina_queue_depth {}
"""


@contextmanager
def serving_health(host: str, port: int, decoders: Decoders) -> Iterator[None]:
    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def handle(self) -> None:
            with suppress(ConnectionError):  # HAProxy resets a check's connection.
                super().handle()

        def do_GET(self) -> None:
            status, body = _answer(self.path, decoders)
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_: object) -> None:
            """There is a check every second."""

    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

    with Server((host, port), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def _answer(path: str, decoders: Decoders) -> tuple[HTTPStatus, str]:
    if path == "/health":
        state = decoders.state
        return _STATUSES[state], f"{state.name.lower()}\n"
    if path == "/metrics":
        return HTTPStatus.OK, _METRICS.format(decoders.queue_depth)
    return HTTPStatus.BAD_REQUEST, "There are only /health and /metrics here.\n"
