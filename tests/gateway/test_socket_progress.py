import socket

import pytest

from despina_gateway.socket_progress import tcp_progress
from tests.support.server import wait_for


@pytest.mark.parametrize(
    ("family", "host"),
    [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::ffff:127.0.0.1")],
    ids=["IPv4", "IPv4 on a socket for both"],
)
def test_a_local_client_has_read_only_what_it_took_from_its_socket(family, host):
    both = family == socket.AF_INET6
    with (
        socket.create_server((host, 0), family=family, dualstack_ipv6=both) as listener,
        socket.create_connection(("127.0.0.1", listener.getsockname()[1])) as client,
        listener.accept()[0] as served,
    ):
        served.sendall(bytes(100))
        client.recv(30)
        wait_for(lambda: tcp_progress(served) == (30, True), timeout=10)
        client.recv(70)
        assert tcp_progress(served) == (100, False)
    assert tcp_progress(served) is None
