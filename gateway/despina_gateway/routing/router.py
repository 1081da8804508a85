"""Starts each of a model's generations on the decoder that its affinity key leads to.

Behind a proxy every generation opens a stream of its own, its *ticket*, which the proxy places and
counts as load. Its events still travel on the gateway's one shared stream to that decoder, since a
response for each token would cost four times as much. The first ticket becomes that stream.
"""

import asyncio
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, cycle
from typing import NamedTuple, cast

from despina.errors import ErrorCode, RequestError
from despina.protocol.calls import Embed, GenerationRequest, Query
from despina.protocol.catalogue import ModelCard
from despina.protocol.events import Embedded, joined
from despina.protocol.replies import Described, Embeddings
from despina_gateway.routing import proxy
from despina_gateway.routing.affinity import by_preference
from despina_gateway.settings import GatewaySettings
from despina_gateway.triton import wire
from despina_gateway.triton.client import ResultT, TritonClient
from despina_gateway.triton.multiplexed_stream import Inbox, MultiplexedStream

#: A dying replica closes its sockets one by one, so a try that came at once could meet it again.
RETRY_SECONDS = 0.2
#: Each takes a rollout or a reload between a stream's opening and the request's arrival.
MAX_MOVES = 8
_HANG_UP_SECONDS = 0.25


class Destination(NamedTuple):
    """One decoder of a model."""

    model_id: str
    #: HAProxy's name for its replica, or empty.
    replica: str
    rank: int
    #: False while its replica is stopping.
    is_serving: bool

    @property
    def engine(self) -> str:
        """Its label in the metrics. As in vLLM, that is the rank."""
        return f"{self.replica}/{self.rank}" if self.replica else str(self.rank)

    @property
    def name(self) -> str:
        return self.model_id if self.engine == "0" else f"{self.model_id}@{self.engine}"


@dataclass(frozen=True)
class Seat:
    """A generation's place on a decoder."""

    rank: str
    instance_id: str
    stream: MultiplexedStream
    ticket: MultiplexedStream | None
    inbox: Inbox


class RequestRouter:
    """`on_described` hears what each generation's decoder is, which a rollout may have changed."""

    def __init__(
        self,
        card: Callable[[], ModelCard],
        client: TritonClient,
        settings: GatewaySettings,
        on_described: Callable[[Described], None],
    ) -> None:
        #: Set when the gateway shuts down, so that nothing starts again.
        self.is_stopping = False
        #: Set when Triton lacks the model, until the manager has been told.
        self.was_missing = False
        self._card = card
        self._client = client
        self._settings = settings
        self._on_described = on_described
        self._loads: Counter[str] = Counter()
        #: Each with its rank, or behind a proxy with its decoder's instance id.
        self._streams: dict[MultiplexedStream, str] = {}

    @property
    def has_replicas(self) -> bool:
        return self._settings.behind_proxy or len(self._card().ranks) > 1

    def places(self, replicas: Mapping[str, bool]) -> list[Destination]:
        return [
            Destination(self._card().id, replica, rank, is_serving)
            for replica, is_serving in replicas.items()
            for rank in range(len(self._card().ranks))
        ]

    async def ask_at(
        self, place: Destination, query: Query, kind: type[ResultT], timeout: float
    ) -> ResultT:
        metadata = {proxy.REPLICA: place.replica} if place.replica else None
        return await self._client.ask(
            self._card().ranks[place.rank], query, kind, timeout, metadata
        )

    async def anywhere(self, call: Callable[[str], Awaitable[ResultT]]) -> ResultT:
        """For a call that any rank or replica can answer. It may fail over, like a generation."""
        ranks = cycle(self._card().ranks)
        for _ in range(self._settings.max_failovers if self.has_replicas else 0):
            try:
                return await call(next(ranks))
            except RequestError as error:
                if error.code is not ErrorCode.UNAVAILABLE:
                    raise
            await asyncio.sleep(RETRY_SECONDS)
        return await call(next(ranks))

    async def embed(self, call: Embed) -> Embeddings:
        """Leaving early stops the work."""
        key, tries = uuid.uuid4().hex, count()  # Nothing is cached for it, so any key will do.
        for _ in range(MAX_MOVES):
            with suppress(wire.Moved):
                return await self.anywhere(lambda _: self._embed_once(call, key, next(tries)))
        raise wire.Moved()

    async def _embed_once(self, call: Embed, key: str, num_tries: int) -> Embeddings:
        seat = await self.seat(call, key, num_tries, None)
        parts: list[Embedded] = []
        try:
            while not (parts and parts[-1].is_last):
                parts.append(cast(Embedded, await seat.inbox.get()))
        finally:
            self.release(seat)
        return joined(parts)

    async def seat(
        self, request: GenerationRequest | Embed, key: str, num_tries: int, shunned: str | None
    ) -> Seat:
        """Raises if no decoder but `shunned` answers, and has then sent the request to none."""
        ranks = by_preference(key, {rank: self._loads[rank] for rank in self._card().ranks})
        rank = ranks[num_tries % len(ranks)]
        # Another key leads the proxy to another replica.
        ticket = self._ticket(rank, f"{key}-{num_tries}" if num_tries else key)
        stream = ticket or self._direct_stream(rank)
        self._loads[rank] += 1
        try:
            opened = await stream.wait_open()
            instance_id = opened.instance_id
            self._on_described(opened.description)
            if instance_id == shunned or self.is_stopping:
                raise wire.unavailable("No other decoder answers")
            if ticket:
                stream = self._shared_stream(instance_id, ticket)
            return Seat(rank, instance_id, stream, ticket, stream.start(request))
        except BaseException:
            self._give_back(rank, stream, ticket)
            raise

    def release(self, seat: Seat) -> None:
        """Cancels the generation, unless it has ended."""
        seat.stream.cancel(seat.inbox)
        self._give_back(seat.rank, seat.stream, seat.ticket)

    async def wait_released(self, seat: Seat) -> None:
        """Until the proxy has seen a ticket end, the next turn would be taken for added load."""
        ending = [stream for stream in (seat.ticket, seat.stream) if stream and not stream.is_open]
        await asyncio.gather(*(stream.wait_closed(_HANG_UP_SECONDS) for stream in ending))

    async def stop(self) -> None:
        self.is_stopping = True
        await self.close_streams(wire.unavailable("The server is shutting down"))

    def close_idle_streams(self) -> None:
        """Triton cannot finish an unload while one is open."""
        for stream in self._streams:
            if stream.is_idle and not self._loads.total():
                stream.close()

    async def close_streams(self, reason: RequestError | None = None) -> None:
        streams = list(self._streams)
        for stream in streams:
            stream.close(reason)
        for stream in streams:
            await stream.wait_closed()

    def _ticket(self, rank: str, key: str) -> MultiplexedStream | None:
        if not self._settings.behind_proxy:
            return None
        return MultiplexedStream(
            self._client, rank, self._settings.heartbeat_timeout, {proxy.AFFINITY: key}
        )

    def _direct_stream(self, rank: str) -> MultiplexedStream:
        """The stream that all generations share on a Triton that is reached directly."""
        return self._kept(rank) or self._keep(
            rank, MultiplexedStream(self._client, rank, self._settings.heartbeat_timeout)
        )

    def _shared_stream(self, instance_id: str, ticket: MultiplexedStream) -> MultiplexedStream:
        if stream := self._kept(instance_id):
            ticket.stand_by()
        return stream or self._keep(instance_id, ticket)

    def _kept(self, name: str) -> MultiplexedStream | None:
        return next((s for s, to in self._streams.items() if to == name and s.takes_more), None)

    def _keep(self, name: str, stream: MultiplexedStream) -> MultiplexedStream:
        self._streams = {kept: to for kept, to in self._streams.items() if kept.is_open}
        self._streams[stream] = name
        return stream

    def _give_back(
        self, rank: str, stream: MultiplexedStream, ticket: MultiplexedStream | None
    ) -> None:
        self._loads[rank] -= 1
        # The proxy counts open streams, so none may linger.
        for used in (ticket, stream) if ticket else ():
            if used.is_idle:
                used.close()
