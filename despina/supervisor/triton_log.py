"""Passes Triton's output on as our own log records, less what would only mislead."""

import json
import logging
import re
import threading
from contextlib import suppress
from typing import IO

from despina.supervisor.memory import MemoryWatch
from despina.telemetry.record import LINE_PREFIX

#: A severity, a date, a time, a process id and a source line, then the message.
_RECORD = re.compile(r"([IWE])\d{4} [\d:.]+ \d+ [\w.]+:\d+\] *(.*)")
_LEVELS = {"I": logging.INFO, "W": logging.WARNING, "E": logging.ERROR}
_NOISE = re.compile(
    r"$|Signal \(15\) received"
    # The rows of its tables.
    r"|\+-+[-+]*$|\| .*\|$"
    # There is no GPU, and none is wanted.
    r"|(Unable|failed) to allocate pinned|Cuda|CUDA|unable to create stream for .*: CUDA"
    # It sets an option of TCP on its Unix sockets too.
    r"|.*NODELAY NOT SUPPORTED"
    # Whoever asked for a load is told why it failed.
    r"|.*\b(load failed for model|failed to (load|poll model)) '|Poll failed for model"
    r"|ERROR: Failed to create instance|Failed to initialize Python stub|At:$|  .*\(\d+\): \S+$"
)
#: What follows any crash, and says nothing of its cause.
_AFTERMATH = re.compile(r"$|\s*\d+# |Signal \(\d+\) received|Non-graceful termination")

log = logging.getLogger(__name__)


class TritonLog:
    def __init__(self, output: IO[bytes], verbose: bool, memory: MemoryWatch) -> None:
        self._memory = memory
        self._last_message = ""
        self._reader = threading.Thread(target=self._relay, args=(output, verbose), daemon=True)
        self._reader.start()

    def last_words(self) -> str:
        """The last thing that a Triton which has ended said."""
        self._reader.join(timeout=1)
        return self._last_message

    def _relay(self, output: IO[bytes], verbose: bool) -> None:
        with output:
            for line in output:
                level, message = _parse(line.decode(errors="replace").rstrip())
                if message.startswith(LINE_PREFIX):
                    log.info("%s", message)
                    continue
                self._memory.note(message)
                if verbose or not (level == logging.INFO or _NOISE.match(message)):
                    if not _AFTERMATH.match(message):
                        self._last_message = message
                    log.log(level, "Triton: %s", message)


def _parse(line: str) -> tuple[int, str]:
    record = _RECORD.match(line)
    if not record:
        return logging.WARNING, line
    severity, message = record.groups()
    if message.startswith('"'):
        with suppress(ValueError):
            message = json.loads(message)
    return _LEVELS[severity], message
