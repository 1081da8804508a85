"""Child processes that cannot outlive us, even if we get SIGKILL."""

import os
import resource
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

#: A service manager may send SIGTERM to all of our processes at once.
_WAIT_FOR_EOF = "trap '' HUP INT TERM; read -r _"
#: A thread's usual stack, and a little more.
_THREAD_BYTES = 9 * 2**20


class Watchdog:
    """A shell that runs `script` once its input closes: on `finish()`, or when we die."""

    def __init__(self, script: str, *arguments: str) -> None:
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", f"{_WAIT_FOR_EOF}; {script}", "despina-watchdog", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )

    def finish(self) -> None:
        if self._shell.returncode is None:
            self._shell.communicate()


class Child:
    """A process in a group of its own, so Ctrl-C reaches only us and one signal ends the group.

    Files whose paths begin with `leftovers` are deleted after it.
    """

    def __init__(self, command: Sequence[str], leftovers: str = "", **options: Any) -> None:
        options.setdefault("stdin", subprocess.DEVNULL)
        self.process = subprocess.Popen(command, start_new_session=True, **options)
        self._watchdog = Watchdog(
            'kill -s KILL -- "-$1"; [ -z "$2" ] || rm -f -- "$2"*', str(self.process.pid), leftovers
        )

    def cause_of_death(self) -> str | None:
        """The end of a sentence that begins with the process's name, or None while it lives."""
        status = self.process.poll()
        return None if status is None else ending_of(status)

    def dead_children(self) -> set[int]:
        """Its children that have ended, but that it has not waited for."""
        with suppress(OSError):
            threads = os.scandir(f"/proc/{self.process.pid}/task")
            lists = [_read_proc(f"{thread.path}/children") for thread in list(threads)]
            children = map(int, b" ".join(lists).split())
            return {pid for pid in children if b"State:\tZ" in _read_proc(f"/proc/{pid}/status")}
        return set()

    def has_room_for_a_thread(self) -> bool:
        """Under `ulimit -v` and `ulimit -d`, which it has from us."""
        with suppress(OSError):
            size, *_, data, _ = map(int, _read_proc(f"/proc/{self.process.pid}/statm").split())
            for kind, pages in (resource.RLIMIT_AS, size), (resource.RLIMIT_DATA, data):
                limit, used = resource.getrlimit(kind)[0], pages * resource.getpagesize()
                if limit != resource.RLIM_INFINITY and used + _THREAD_BYTES > limit:
                    return False
        return True

    def ask_to_stop(self) -> None:
        self.process.terminate()

    def stop(self, patience: float = 0) -> None:
        """Waits up to `patience` seconds for the process to end, then kills its whole group."""
        try:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(patience)
        finally:
            self._watchdog.finish()
            self.process.kill()
            self.process.wait()
            if self.process.stdin:
                with suppress(BrokenPipeError):
                    self.process.stdin.close()


def ending_of(status: int) -> str:
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def _read_proc(path: str) -> bytes:
    """With pathlib, looking at Triton's many threads was most of an idle server's CPU."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 4096)
    finally:
        os.close(descriptor)


def environment_with(**paths: str | Path) -> dict[str, str]:
    """Our environment, with each of `paths` put first in the search path of that name."""
    environment = dict(os.environ)
    for name, path in paths.items():
        environment[name] = os.pathsep.join(filter(None, [str(path), environment.get(name)]))
    return environment
