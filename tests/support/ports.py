import socket
from contextlib import ExitStack

from despina.supervisor.settings import TritonSettings


def free_ports(count):
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in sockets]


def triton_on_free_ports(**settings):
    http, grpc, metrics = free_ports(3)
    return TritonSettings(
        triton_http_port=http, triton_grpc_port=grpc, triton_metrics_port=metrics, **settings
    )
