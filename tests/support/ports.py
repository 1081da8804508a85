"""Ports for servers that bind them seconds later."""

import itertools
import os
import socket

from despina.supervisor.settings import TritonSettings

# Each test process has a range of its own, below those that the system hands out. Otherwise one
# could take a port between another's choosing it and binding it.
_PORTS_FOR_EACH = 1500
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw-1").removeprefix("gw"))
_FIRST = 21_500 + _WORKER * _PORTS_FOR_EACH
# Two separate runs share a range, so they begin at different places in it.
_candidates = (_FIRST + each % _PORTS_FOR_EACH for each in itertools.count(os.getpid() * 101))


def free_ports(count):
    return list(itertools.islice(filter(_is_free, _candidates), count))


def _is_free(port):
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


def triton_on_free_ports(all_ports=False, **settings):
    """With `all_ports`, the HTTP and metrics ports are opened too, which costs a process."""
    http, grpc, metrics = free_ports(3)
    if all_ports:
        settings |= {"triton_http_port": http, "triton_metrics_port": metrics}
    return TritonSettings(triton_grpc_port=grpc, **settings)
