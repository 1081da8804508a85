"""Hosts in network namespaces of their own, on one bridge. It needs root, and iproute2.

with Network() as network:
    host = network.add_host()
    Server(model, "--host", host.address, wrapper=host.wrapper)

The calling thread moves to a new namespace too, where it is `Network.address`. So nothing here
touches the machine's own network, or can reach it.
"""

import ctypes
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from tests.support.server import wait_for

_CLONE_NEWNET = 0x40000000
_SUBNET = "10.77.0"
_LIBC = ctypes.CDLL(None, use_errno=True)


def can_add_delay():
    return os.geteuid() == 0 and all(map(shutil.which, ("ip", "vde_switch", "wirefilter")))


def ip(words, wrapper=()):
    subprocess.run([*wrapper, "ip", *words.split()], check=True)


@dataclass(frozen=True)
class Host:
    address: str
    #: Put before a command, it runs that on the host.
    wrapper: tuple[str, ...]
    link: str

    def unplug(self):
        """Its packets vanish, as when a cable is pulled. Nobody is told."""
        ip(f"link set {self.link} nomaster")

    def plug_in(self):
        ip(f"link set {self.link} master bridge0")


class Network:
    address = f"{_SUBNET}.1"

    def __enter__(self):
        self._cleanup, self._num_hosts = ExitStack(), 0
        home = self._cleanup.enter_context(Path("/proc/thread-self/ns/net").open())
        if _LIBC.unshare(_CLONE_NEWNET):
            raise SystemExit(f"No network namespace: {os.strerror(ctypes.get_errno())}. Be root.")
        self._cleanup.callback(_LIBC.setns, home.fileno(), _CLONE_NEWNET)
        ip("link set lo up")
        ip("link add bridge0 address 02:00:00:00:00:01 up type bridge")
        ip(f"address add {self.address}/24 dev bridge0")
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def add_host(self, delay_ms=0):
        """`delay_ms` is added in each direction. That needs vde-switch and vde-wirefilter."""
        self._num_hosts += 1
        address, link = f"{_SUBNET}.{1 + self._num_hosts}", f"host{self._num_hosts}"
        # The namespace lasts as long as this process, which ends with its input.
        keeper = self._start("unshare", "--net", "sh", "-c", "echo; exec cat")
        keeper.stdout.readline()
        host = Host(address, ("nsenter", f"--net=/proc/{keeper.pid}/ns/net"), link)
        ip(f"link add {link} up type veth peer name eth0 netns {keeper.pid}")
        for words in ("link set lo up", "link set eth0 up", f"address add {address}/24 dev eth0"):
            ip(words, host.wrapper)
        if delay_ms:
            self._delay(link, delay_ms)
        else:
            host.plug_in()
        return host

    def _delay(self, link, delay_ms):
        """A wire in user space, since not every kernel has netem."""
        ip(f"link add {link}bridge up type bridge")
        ip(f"link set {link} master {link}bridge")
        for tap, bridge in ((f"{link}a", f"{link}bridge"), (f"{link}b", "bridge0")):
            ip(f"tuntap add {tap} mode tap")
            ip(f"link set {tap} up master {bridge}")
        hub = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()), "hub")
        self._start("vde_switch", "--hub", "--tap", f"{link}a", "--sock", hub)
        wait_for((hub / "ctl").exists)
        self._start("wirefilter", "-v", f"{hub}:tap://{link}b", "-d", str(delay_ms))

    def _start(self, *command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = self._cleanup.enter_context(subprocess.Popen(command, **pipes))
        self._cleanup.callback(process.kill)
        return process
