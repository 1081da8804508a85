"""A place outside the pool that takes the blocks it evicts, or supplies those it lacks.

When a sequence is admitted, each connector in turn is asked how far it can take it. The sequence
waits while a thread of the connector's delivers the blocks, and the engine's thread copies them in
between steps. However a load ends, the sequence goes on from the longest prefix that it then has.
"""

from __future__ import annotations

import queue
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from despina.kv_cache.pool import BlockPool
from despina.kv_cache.prefix_index import Block, Key, PrefixIndex
from despina.kv_cache.sequence import CachedSequence
from despina.kv_cache.spec import Place

Bytes = NDArray[np.uint8]

#: Bounds the memory of a load, and the time that it adds to one step.
_MAX_BYTES_IN_FLIGHT = 32 * 2**20


class Connector(ABC):
    """Every method is called on the engine's thread. Only `save` and `close` may wait."""

    def __init__(self, pools: Sequence[Bytes]) -> None:
        #: For each group, a row of bytes for each block.
        self.pools = pools

    @abstractmethod
    def reach(
        self, sequence: CachedSequence, limit: int, is_cached: Callable[[Place], object]
    ) -> int:
        """After how many blocks, up to `limit`, it could let the sequence go on."""

    @abstractmethod
    def start(self, load: Load) -> None:
        """Has another thread `deliver` what the load wants, and `close` it whatever happens."""

    @abstractmethod
    def finish(self, load: Load, num_tokens: int) -> None:
        """A load is over, or was abandoned. It has spared its sequence this many tokens."""

    def keep(self, key: Key, block: Block) -> None:  # noqa: B027 (Not every connector stores.)
        """A cached block is about to be overwritten."""

    def save(self, cached: list[tuple[Key, Block]]) -> None:  # noqa: B027
        """All these may soon be lost. The most valuable come last."""

    @abstractmethod
    def close(self) -> None: ...


class Load:
    """A connector's thread may read it, and call `deliver` and `close`."""

    def __init__(
        self,
        connector: Connector,
        sequence: CachedSequence,
        num_blocks: int,
        pool: BlockPool,
        wake: Callable[[], None],
    ) -> None:
        self.connector = connector
        self.sequence = sequence
        self.num_blocks = num_blocks
        self.began_at = time.monotonic()
        self.wanted: list[Place] = []
        #: What is at hand so far. The load holds each.
        self.blocks: dict[Place, Block] = {}
        #: The sequence was cancelled or preempted, so nothing more need be delivered.
        self.is_abandoned = False
        self._is_closed = False
        self._pool = pool
        self._wake = wake
        self._arrivals: queue.Queue[tuple[Place, Bytes]] = queue.Queue(
            max(1, _MAX_BYTES_IN_FLIGHT // pool.layout.block_bytes)
        )

    def begin(self, cached: dict[Place, Block]) -> bool:
        """Holds what the pool has already, and asks for the rest. False if there is no room."""
        pool, sequence = self._pool, self.sequence
        self.wanted = [each for each in pool.layout.needed(self.num_blocks) if each not in cached]
        idle_bytes = pool.bytes_of(each for each in cached.values() if not pool.num_holders(each))
        num_bytes = max(sequence.reserved_bytes, pool.bytes_of(self.wanted) + idle_bytes)
        if not (self.wanted and pool.reserve(sequence, num_bytes)):
            return False
        pool.reserve(sequence, num_bytes - idle_bytes)
        self.blocks = {place: pool.hold(block) for place, block in cached.items()}
        self.connector.start(self)
        return True

    def deliver(self, place: Place, data: Bytes) -> None:
        """It waits while the engine is behind."""
        if not self.is_abandoned:
            self._arrivals.put((place, data))
            self._wake()

    def close(self) -> None:
        self._is_closed = True
        self._wake()

    def receive(self) -> bool:
        """Copies what has arrived into the pool. True once nothing more will."""
        pool, is_over = self._pool, self._is_closed
        for place, data in self._take_arrivals():
            pool.reserve(self.sequence, self.sequence.reserved_bytes - pool.bytes_of([place]))
            block = self.blocks[place] = pool.allocate(place.group)
            self.connector.pools[place.group][block.id] = data
        return is_over

    def end(self, num_tokens: int) -> None:
        self.is_abandoned = True
        self._take_arrivals()  # The connector's thread may be waiting for room.
        for block in self.blocks.values():
            self._pool.release(block)
        self.connector.finish(self, num_tokens)

    def _take_arrivals(self) -> list[tuple[Place, Bytes]]:
        return [self._arrivals.get() for _ in range(self._arrivals.qsize())]


class Loads:
    """The connectors, and the loads that they have under way."""

    def __init__(self) -> None:
        #: In the order in which they are asked.
        self.connectors: list[Connector] = []
        #: Called on a connector's thread, when `receive` has something to do.
        self.on_arrival: Callable[[], None] = lambda: None
        self._loads: dict[CachedSequence, Load] = {}

    def start(
        self,
        sequence: CachedSequence,
        hashes: list[bytes],
        pool: BlockPool,
        index: PrefixIndex,
        after: Connector | None,
    ) -> None:
        """With the first connector that has more of these blocks than the sequence has."""
        for connector in self.connectors[self.connectors.index(after) + 1 if after else 0 :]:
            reach = connector.reach(sequence, len(hashes), partial(index.find_at, hashes))
            if reach * pool.layout.block_size > sequence.num_computed_tokens:
                load = Load(connector, sequence, reach, pool, self.on_arrival)
                if load.begin(index.find_all(hashes, pool.layout.needed(reach))):
                    self._loads[sequence], sequence.is_loading = load, True
                    return

    def receive(self) -> Iterator[Load]:
        """Copies in what has been delivered, and gives the loads that will get nothing more."""
        return filter(Load.receive, list(self._loads.values()))

    def end(self, sequence: CachedSequence, num_tokens: int = 0) -> None:
        if load := self._loads.pop(sequence, None):
            sequence.is_loading = False
            load.end(num_tokens)

    def held_for(self, sequence: CachedSequence) -> Iterable[Block]:
        return self._loads[sequence].blocks.values() if sequence in self._loads else ()

    def offer(self, key: Key, block: Block) -> None:
        for connector in self.connectors:
            connector.keep(key, block)

    def save(self, index: PrefixIndex) -> None:
        for connector in self.connectors:
            connector.save(index.worth_keeping())

    def close(self, index: PrefixIndex) -> None:
        for sequence in list(self._loads):
            self.end(sequence)
        self.save(index)
        for connector in self.connectors:
            connector.close()
