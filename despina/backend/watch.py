"""The thread that looks after open requests. It sleeps while there are none."""

import logging
import threading
import time
from typing import Protocol

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.05
# Asking Triton about one request costs about 100 µs, so a crowd is asked less often.
_SECONDS_FOR_EACH = 0.002


class Watched(Protocol):
    def tick(self) -> bool:
        """Does what is due. False once there is nothing more to watch."""


class Watch:
    def __init__(self) -> None:
        self._watched: set[Watched] = set()
        self._changed = threading.Condition()
        self._is_open = True
        self._thread = threading.Thread(target=self._run, name="watch", daemon=True)
        self._thread.start()

    def add(self, watched: Watched) -> None:
        with self._changed:
            self._watched.add(watched)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._is_open = False
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._watched or not self._is_open)
            if not self._is_open:
                return
            time.sleep(max(_TICK_SECONDS, _SECONDS_FOR_EACH * len(self._watched)))
            for watched in self._watched.copy():
                try:
                    if not watched.tick():
                        self._watched.discard(watched)
                except Exception:
                    logger.exception("An open request could not be checked")
