"""The one way from a request to a decoder.

If the model has several, a generation outlives its own by running again with the same seed.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from itertools import count

from despina.clock import awake
from despina.errors import ErrorCode, RequestError, is_outage, timed_out
from despina.protocol.calls import GenerationRequest
from despina.protocol.events import Accepted, Done, Embedded
from despina_gateway.routing.affinity import affinity_key
from despina_gateway.routing.replay import Event, Replay
from despina_gateway.routing.router import MAX_MOVES, RETRY_SECONDS, RequestRouter, Seat
from despina_gateway.settings import GatewaySettings
from despina_gateway.triton import wire

logger = logging.getLogger(__name__)

#: A new request is refused after this many decoders have not answered.
_FIRST_TRIES = 4
#: After these, the decoder that failed may have it again: the fault may have been the network's.
_TRIES_ELSEWHERE = 8


class RoutedGeneration:
    """Starts at the first `get`. Whoever stops reading must `cancel`.

    `load` waits for the model, which may have been evicted, or be away while Triton restarts.
    """

    def __init__(
        self,
        request: GenerationRequest,
        router: RequestRouter,
        load: Callable[[], Awaitable[object]],
        settings: GatewaySettings,
        on_failover: Callable[[], None],
    ) -> None:
        self._request = request
        self._router = router
        self._load = load
        self._settings = settings
        self._on_failover = on_failover
        self._key = affinity_key(request) if router.has_replicas else ""
        self._replay = Replay(request.options.return_incremental) if router.has_replicas else None
        self._seed = request.options.seed
        timeout_ms = request.options.timeout_ms
        self._deadline = time.monotonic() + timeout_ms / 1000 if timeout_ms else math.inf
        self._seat: Seat | None = None
        self.was_seated = False
        self._num_failovers = 0
        self._num_moves = 0
        self._lost_instance: str | None = None
        self._waits_until = -math.inf

    @asynccontextmanager
    async def in_time(self) -> AsyncIterator[None]:
        """Holds a wait to the request's `timeout_ms`. Once it has a decoder, that does so."""
        try:
            async with asyncio.timeout(None if self._deadline == math.inf else self._seconds_left):
                yield
        except TimeoutError:
            raise timed_out(self._request.options.timeout_ms) from None

    @property
    def version(self) -> str:
        """Tells its decoder from those before and after a rollout, which may keep the number."""
        assert self._seat
        return self._seat.stream.version if self._router.has_replicas else self._seat.instance_id

    @property
    def has_delta(self) -> bool:
        return self._seat is not None and self._seat.inbox.has_delta

    def cancel(self) -> None:
        """Stops the generation, unless it has ended."""
        if self._seat:
            self._router.release(self._seat)
            self._seat = None

    async def get(self) -> Event:
        """The next event. A failure is raised."""
        while True:
            if not self._seat:
                async with self.in_time():
                    self._seat = await self._try_decoders()
            seat, self.was_seated = self._seat, True
            try:
                event = await seat.inbox.get()
            except RequestError as error:
                self.cancel()
                await self._recover(error, seat)
                continue
            assert not isinstance(event, Embedded)
            if isinstance(event, Accepted):
                self._seed = event.seed
            elif isinstance(event, Done):
                self.cancel()
                await self._router.wait_released(seat)
            if news := self._replay.news(event) if self._replay else event:
                return news

    async def _recover(self, error: RequestError, seat: Seat) -> None:
        """Raises, unless the generation is to run again."""
        if isinstance(error, wire.Moved) and self._num_moves < MAX_MOVES:
            self._num_moves += 1
            return
        if error.code is ErrorCode.TIMEOUT:
            raise timed_out(self._request.options.timeout_ms)
        if error.code is ErrorCode.QUEUE_FULL and awake() < self._waits_until:
            await asyncio.sleep(RETRY_SECONDS)
            return
        if not is_outage(error) or self._router.is_stopping or not self._replay:
            raise error
        if self._num_failovers == self._settings.max_failovers:
            raise wire.unavailable(
                f"The request has lost its decoder more often than --max-failovers "
                f"{self._num_failovers} allows, and may itself be the cause. The last time: "
                f"{error.message.removesuffix(wire.TRY_AGAIN)}"
            )
        logger.warning("A generation has lost its decoder, and moves to another.")
        self._num_failovers += 1
        self._lost_instance = seat.instance_id
        self._waits_until = awake() + self._settings.failover_timeout
        self._on_failover()

    async def _try_decoders(self) -> Seat:
        first_tries = _FIRST_TRIES if self._router.has_replicas else 1
        for num_tries in count():
            if self._router.is_stopping:
                break
            shunned = self._lost_instance if num_tries < _TRIES_ELSEWHERE else None
            try:
                await self._load()
                return await self._router.seat(self._reissue(), self._key, num_tries, shunned)
            except RequestError as error:
                has_time = num_tries + 1 < first_tries or awake() < self._waits_until
                if isinstance(error, wire.NotLoaded) and not self._settings.behind_proxy:
                    self._router.was_missing = True  # It was evicted, and is loaded again.
                    has_time |= num_tries < MAX_MOVES
                if error.code is not ErrorCode.UNAVAILABLE or not has_time:
                    raise
            await asyncio.sleep(RETRY_SECONDS if num_tries else 0)
        raise wire.unavailable("The server is shutting down")

    def _reissue(self) -> GenerationRequest:
        """The request with the seed that it was given, and the time that it has left."""
        changes = {} if self._seed is None else {"seed": self._seed}
        if self._deadline < math.inf:
            timeout_ms = self._request.options.timeout_ms
            changes["timeout_ms"] = max(1, min(timeout_ms, round(self._seconds_left * 1000)))
        return self._request.with_options(**changes)

    @property
    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()
