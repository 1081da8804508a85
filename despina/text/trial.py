"""Tries a large grammar in a process of its own before the decoder's process compiles it.

llguidance recurses once for each link in a chain of rules or `$ref`s, and a long chain overflows
the stack. Some long patterns take minutes. Neither can be caught or stopped on a thread.

This file is also the program that the trial runs, so it imports nothing from this package.
"""

import resource
import subprocess
import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer

#: A smaller grammar has no room for a chain or a pattern that could do harm.
SAFE_BYTES = 2048
_MAX_CPU_SECONDS = 3
_MAX_WAIT_SECONDS = 60
_MAX_MEMORY_BYTES = 2 * 2**30
# Well under a worker thread's stack, so that what passes here is safe there.
_STACK_BYTES = 2**20


def compiles_safely(grammar: bytes) -> bool:
    """Whether compiling comes to an end, be it with a matcher or with an error message."""
    if len(grammar) <= SAFE_BYTES:
        return True
    command = [sys.executable, "-P", __file__]
    for _ in range(2):  # The first time-out may only mean that the machine was paused.
        with suppress(subprocess.TimeoutExpired):
            trial = subprocess.run(
                command, input=grammar, capture_output=True, check=False, timeout=_MAX_WAIT_SECONDS
            )
            if trial.returncode > 0:
                raise RuntimeError(f"Cannot try a grammar: {trial.stderr.decode(errors='replace')}")
            return trial.returncode == 0
    return False


def _compile(grammar: str) -> None:
    LLMatcher(LLTokenizer("byte", slices=[]), grammar, log_level=0).compute_bitmask()


def _main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (_MAX_CPU_SECONDS, _MAX_CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    worker = threading.Thread(target=_compile, args=[sys.stdin.buffer.read().decode()])
    worker.start()
    worker.join()


if __name__ == "__main__":
    _main()
