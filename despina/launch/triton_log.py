"""Passes Triton's output on, less what would only mislead."""

import re
import sys
import threading
from typing import IO

#: A severity, a date, a time, a process id and a source line.
_PREFIX = re.compile(r"[IWE]\d{4} [\d:.]+ \d+ [\w.]+:\d+\] ")
_NOISE = re.compile(
    r"Signal \(15\) received"
    r"|.*\] \"?("
    # There is no GPU, and none is wanted.
    r"Unable to allocate pinned|Cuda|CUDA"
    # Whoever asked for the load is told the reason.
    r"|failed to (load|poll model) '|Poll failed for model|ERROR: Failed to create instance"
    r")"
)


class TritonLog:
    def __init__(self, output: IO[bytes], verbose: bool) -> None:
        self._last_line = ""
        self._reader = threading.Thread(target=self._relay, args=(output, verbose), daemon=True)
        self._reader.start()

    def last_words(self) -> str:
        """The last thing that a Triton which has ended said."""
        self._reader.join(timeout=1)
        return _PREFIX.sub("", self._last_line).strip()

    def _relay(self, output: IO[bytes], verbose: bool) -> None:
        with output:
            for raw in output:
                line = raw.decode(errors="replace")
                if verbose or not _NOISE.match(line):
                    self._last_line = line
                    _write(line)


def _write(line: str) -> None:
    try:
        sys.stderr.write(line)
    except (OSError, ValueError):
        return  # With our own log closed we must still read, or Triton would block on its pipe.
