"""A replica's `/health` for the proxy, and its `/metrics` for an autoscaler or Prometheus.

Triton's own health route calls a dead decoder ready, and cannot say that it is draining.
"""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from prometheus_client.core import GaugeMetricFamily, Metric

from despina.protocol.keys import Keyring
from despina.supervisor.decoders import Decoders, State
from despina.supervisor.manager.manager import ModelManager
from despina.telemetry.metrics import metrics_of, render

_STATUSES = {
    State.DOWN: HTTPStatus.SERVICE_UNAVAILABLE,
    State.SERVING: HTTPStatus.OK,
    # This is how HAProxy is told to send nothing new.
    State.DRAINING: HTTPStatus.NOT_FOUND,
}
#: It names no model, so an autoscaler needs no key for it.
_QUEUE_DEPTH = ("despina_queue_depth", "Requests that are running or waiting on this replica.")


@contextmanager
def serving_health(
    host: str, port: int, decoders: Decoders, manager: ModelManager, keyring: Keyring
) -> Iterator[None]:
    def answer(path: str, headers: dict[str, str]) -> tuple[HTTPStatus, bytes]:
        if path == "/health":
            state = decoders.state
            return _STATUSES[state], f"{state.name.lower()}\n".encode()
        if path != "/metrics":
            return HTTPStatus.BAD_REQUEST, b"There are only /health and /metrics here.\n"
        metrics: list[Metric] = [GaugeMetricFamily(*_QUEUE_DEPTH, decoders.queue_depth)]
        if keyring.admit(headers) is not None:
            for report in manager.reports():
                metrics += metrics_of(report.model_id, report.engine, report.status)
        elif "authorization" in headers:
            return HTTPStatus.UNAUTHORIZED, b"That is not this server's --api-key.\n"
        return HTTPStatus.OK, render(metrics)

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def handle(self) -> None:
            with suppress(ConnectionError):  # HAProxy resets a check's connection.
                super().handle()

        def do_GET(self) -> None:
            headers = {name.lower(): value for name, value in self.headers.items()}
            status, body = answer(self.path, headers)
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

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
