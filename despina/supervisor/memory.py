"""Tells whether a process failed for want of memory, which it rarely says itself."""

import re
import time
from contextlib import suppress
from pathlib import Path

from despina.errors import OUT_OF_MEMORY
from despina.machine import memory_limit, process_memory_limit

_VMSTAT = Path("/proc/vmstat")
_SECONDS_TO_REMEMBER = 60


class MemoryWatch:
    """Covers the time from its making."""

    def __init__(self) -> None:
        self._begin()

    def all_is_well(self) -> None:
        """Forgets old signs, so that they are not blamed for a failure much later."""
        if time.monotonic() > self._began_at + _SECONDS_TO_REMEMBER:
            self._begin()

    def _begin(self) -> None:
        self._began_at = time.monotonic()
        self._earlier_kills = _count_kills()
        self._was_refused = False

    def note(self, output: str) -> None:
        self._was_refused |= bool(OUT_OF_MEMORY.search(output))

    def explain(self, failure: str) -> str:
        """`failure` as a sentence, followed by what is known of memory as its cause."""
        self.note(failure)
        sentence = f"{failure.rstrip('.')}."
        limit = f"{memory_limit() // 2**20:,} MiB"
        if self._was_refused or _count_kills() > self._earlier_kills:
            return (
                f"{sentence} There is not enough memory: the limit here is {limit}. Raise it, or "
                "use a smaller model, --quantization int4 or a lower --kv-cache-memory-bytes."
            )
        if process_memory_limit():
            return f"{sentence} There may not be enough memory: ulimit allows only {limit}."
        return sentence


def own_bytes(pid: int | None) -> int:
    """The memory of a process that no file backs. 0 once it has ended."""
    with suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_bytes()
        if found := re.search(rb"^RssAnon:\s+(\d+) kB", status, re.MULTILINE):
            return int(found[1]) * 1024
    return 0


def _count_kills() -> int:
    """By the kernel's out-of-memory killer, whether the machine's limit was met or a cgroup's."""
    text = _VMSTAT.read_text(encoding="ascii") if _VMSTAT.exists() else ""
    found = re.search(r"^oom_kill (\d+)", text, re.MULTILINE)
    return int(found[1]) if found else 0
