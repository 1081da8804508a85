"""Restarts what dies, with backoff, until it is told to stop or a process keeps crashing."""

import logging
import time
from collections.abc import Sequence
from typing import NoReturn, Protocol

from despina.clock import awake
from despina.errors import SetupError

_SECONDS_BETWEEN_CHECKS = 0.5
_FIRST_BACKOFF_SECONDS = 0.5
_LONGEST_BACKOFF_SECONDS = 30
#: A process that has lasted this long is not in a crash loop.
_STEADY_SECONDS = 60

log = logging.getLogger(__name__)


class Service(Protocol):
    name: str

    def start(self) -> None: ...

    def fault(self) -> str | None:
        """What is wrong, as the rest of a sentence that begins with `name`."""

    def drain(self, deadline: float) -> None:
        """Lets the work in hand finish until `deadline` on the `awake` clock, then stops."""

    def kill(self) -> None:
        """Ends it at once, in whatever state it is."""


def supervise(services: Sequence[Service], max_restarts: int) -> NoReturn:
    """Looks after started services. Ends by `KeyboardInterrupt`, or `SetupError` on giving up."""
    keepers = [Keeper(service, max_restarts) for service in services]
    while True:
        for keeper in keepers:
            keeper.check()
        time.sleep(_SECONDS_BETWEEN_CHECKS)


class Keeper:
    """Looks after one service, each time that `check` is called."""

    def __init__(self, service: Service, max_restarts: int) -> None:
        self._service = service
        self._max_restarts = max_restarts
        self._restarts = 0
        self._started_at = awake()
        self._restart_at: float | None = None

    def check(self) -> None:
        if self._restart_at is None:
            if fault := self._service.fault():
                self._plan_restart(f"{self._service.name} {fault.rstrip('.')}.")
        elif awake() >= self._restart_at:
            self._restart()

    def _plan_restart(self, cause: str) -> None:
        self._service.kill()
        if self._restart_at is None and awake() - self._started_at > _STEADY_SECONDS:
            self._restarts = 0
        if self._restarts >= self._max_restarts:
            raise SetupError(
                f"{cause} Giving up, as it has reached --max-restarts {self._max_restarts}."
            )
        backoff = min(
            _FIRST_BACKOFF_SECONDS * 2 ** min(self._restarts, 16), _LONGEST_BACKOFF_SECONDS
        )
        self._restarts += 1
        self._restart_at = awake() + backoff
        log.error("%s Restarting it in %g seconds.", cause, backoff)

    def _restart(self) -> None:
        try:
            self._service.start()
        except SetupError as error:
            self._plan_restart(f"{self._service.name} did not start: {error}")
        else:
            self._started_at = awake()
            self._restart_at = None
            log.info("%s has been restarted.", self._service.name)
