"""Replicas behind the real HAProxy, with the config that ships, all on loopback.

As in compose and Kubernetes, each replica has an address of its own and the same ports, and the
proxy finds them through DNS.
"""

import asyncio
import os
import shutil
import socket
import struct
import subprocess
import threading
from contextlib import ExitStack
from pathlib import Path
from socketserver import BaseRequestHandler, UDPServer

from despina.errors import RequestError
from despina_gateway.routing.proxy import list_replicas
from tests.support.ports import free_ports
from tests.support.server import Server, wait_for

CONFIG = Path(__file__).parents[2] / "deploy/helm/despina/files/haproxy.cfg"

_HEADER_BYTES = 12
_ADDRESS_RECORD = 1


class _Lookup(BaseRequestHandler):
    """Answers every name with all of the fleet's addresses."""

    def handle(self):
        query, channel = self.request
        question = query[_HEADER_BYTES : query.index(0, _HEADER_BYTES) + 5]
        hosts = list(self.server.hosts) if question[-3] == _ADDRESS_RECORD else []
        header = query[:2] + struct.pack("!5H", 0x8180, 1, len(hosts), 0, 0)
        # A pointer to the question's name, the type, the class, seconds to live, and a length.
        record = struct.pack("!3HIH", 0xC000 + _HEADER_BYTES, _ADDRESS_RECORD, 1, 1, 4)
        answers = b"".join(record + socket.inet_aton(host) for host in hosts)
        channel.sendto(header + question + answers, self.client_address)


class Fleet:
    """`address` is the proxy's. Leaving the `with` block ends it and every replica."""

    def __init__(self):
        proxy_port, self._grpc_port, self.health_port = free_ports(3)
        self.address = f"127.0.0.1:{proxy_port}"
        #: The replicas, by host.
        self.replicas = {}
        self._cleanup = ExitStack()

    def __enter__(self):
        names = self._cleanup.enter_context(UDPServer(("127.0.0.1", 0), _Lookup))
        names.hosts = self.replicas
        threading.Thread(target=names.serve_forever, args=(0.05,), daemon=True).start()
        self._cleanup.callback(names.shutdown)
        self._variables = {
            "PROXY_ADDRESS": self.address,
            "NAMESERVER": f"127.0.0.1:{names.server_address[1]}",
            "REPLICAS_GRPC_PORT": str(self._grpc_port),
            "REPLICAS_HEALTH_PORT": str(self.health_port),
        }
        self.start_proxy()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def start_proxy(self):
        program = shutil.which("haproxy", path=f"{os.environ['PATH']}:/usr/sbin")
        assert program, "These tests need HAProxy. ./test fetches it."
        self.proxy = subprocess.Popen([program, "-db", "-f", CONFIG], env=self._variables)
        self._cleanup.callback(self.proxy.wait)
        self._cleanup.callback(self.proxy.kill)

    def launch(self, host, *arguments, wrapper=()):
        """Starts a replica without waiting for it. `arguments` follow `despina serve`."""
        replica = Server(
            *arguments,
            *("--headless", "--triton-host", host),
            *("--triton-grpc-port", self._grpc_port, "--health-port", self.health_port),
            wrapper=wrapper,
        )
        replica.grpc_address = f"{host}:{self._grpc_port}"
        self.replicas[host] = replica.launch()
        self._cleanup.callback(replica.close)
        return replica

    async def num_serving(self):
        """As the proxy sees it."""
        try:
            return sum((await list_replicas(self.address)).values())
        except RequestError:
            return 0

    def wait_until_serving(self):
        def all_serve():
            for replica in self.replicas.values():
                assert replica.process.poll() is None, replica.log
            # The proxy takes a replica that it has just found for healthy, until its first check.
            are_ready = all("Despina is ready" in each.log for each in self.replicas.values())
            return are_ready and asyncio.run(self.num_serving()) == len(self.replicas)

        wait_for(all_serve)
