"""A clock for watchdogs, which stands still while this process is frozen.

`docker pause`, a suspended virtual machine and Ctrl-Z let the monotonic clock run on. A watchdog
that read it would wake up to find that its healthy peer had been silent for too long.
"""

import asyncio
import threading
import time
from functools import cache

_TICK_SECONDS = 0.25
#: A longer gap between two ticks counts as only this much.
_LONGEST_GAP_SECONDS = 0.5


class _Clock:
    def __init__(self) -> None:
        now = time.monotonic()
        #: The monotonic time and our own, as one value so that a reader needs no lock.
        self._last_tick = (now, now)
        threading.Thread(target=self._run, name="clock", daemon=True).start()

    def read(self) -> tuple[float, float]:
        ticked_at, seconds = self._last_tick
        now = time.monotonic()
        return now, seconds + min(now - ticked_at, _LONGEST_GAP_SECONDS)

    def _run(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            self._last_tick = self.read()


_clock = cache(_Clock)


def awake() -> float:
    """Like `time.monotonic()`, less the pauses. Do not compare one with the other."""
    return _clock().read()[1]


class AwakeEventLoop(asyncio.SelectorEventLoop):
    """Its sleeps and time-outs all leave out the pauses."""

    def time(self) -> float:
        return awake()
