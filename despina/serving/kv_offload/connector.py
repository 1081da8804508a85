"""Joins the pool to a `DiskStore`. The engine's thread only copies memory."""

import hashlib
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from despina.engine.request import Request
from despina.kv_cache.connector import Bytes, Connector, Load
from despina.kv_cache.prefix_index import Block, Key
from despina.kv_cache.sequence import CachedSequence
from despina.kv_cache.spec import KvLayout, Place
from despina.protocol.replies import Totals
from despina.serving.kv_offload.store import DiskStore

logger = logging.getLogger(__name__)

#: Evicted blocks wait in memory for the disk. Beyond this they are dropped.
_MAX_UNWRITTEN_BYTES = 256 * 2**20
_NUM_READERS = 2
_SECONDS_BETWEEN_WARNINGS = 600


class DiskConnector(Connector):
    def __init__(
        self, pools: list[Bytes], layout: KvLayout, store: DiskStore, digest: bytes, totals: Totals
    ) -> None:
        """`digest` covers all that decides a block's bits, apart from its key."""
        super().__init__(pools)
        self._layout = layout
        self._store = store
        self._digest = digest
        self._totals = totals
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="kv-write")
        self._readers = ThreadPoolExecutor(_NUM_READERS, thread_name_prefix="kv-read")
        self._lock = threading.Lock()
        self._unwritten: dict[str, Bytes] = {}
        self._unwritten_bytes = 0
        self._quiet_until = 0.0

    def reach(
        self, sequence: CachedSequence, limit: int, is_cached: Callable[[Place], object]
    ) -> int:
        def has(place: Place) -> bool:
            if is_cached(place):
                return True
            name = self._name_at(sequence, place)
            return name in self._unwritten or name in self._store

        return self._layout.longest_prefix(limit, has)

    def start(self, load: Load) -> None:
        names = [self._name_at(load.sequence, place) for place in load.wanted]
        self._readers.submit(self._read, load, names)

    def finish(self, load: Load, num_tokens: int) -> None:
        request = load.sequence.request
        if isinstance(request, Request) and not request.stats.preemptions:
            request.stats.cached_tokens += num_tokens
            self._totals.disk_cache_hits += num_tokens

    def keep(self, key: Key, block: Block) -> None:
        name, row = self._name(key), self.pools[block.group][block.id]
        if name in self._store:
            self._writer.submit(self._store.touch, name, time.time_ns())
        elif name not in self._unwritten and self._unwritten_bytes < _MAX_UNWRITTEN_BYTES:
            with self._lock:
                self._unwritten[name] = row.copy()
                self._unwritten_bytes += len(row)
            self._writer.submit(self._write_evicted, name)

    def save(self, cached: list[tuple[Key, Block]]) -> None:
        self._writer.submit(self._write_cached, cached).result()

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._writer.shutdown()

    def _name(self, key: Key) -> str:
        return hashlib.sha256(b"%b%b%d" % (self._digest, key.block_hash, key.group)).hexdigest()

    def _name_at(self, sequence: CachedSequence, place: Place) -> str:
        block_hash = sequence.block_hash(place.number, self._layout.block_size)
        return self._name(Key(place.group, block_hash))

    def _read(self, load: Load, names: list[str]) -> None:
        """On a reader's thread. After a bad entry it reads on, so that all bad ones are found."""
        failure = None
        try:
            for place, name in zip(load.wanted, names, strict=True):
                if load.is_abandoned:
                    return
                # What is read evicts other blocks, and their writing must keep up.
                if self._unwritten_bytes > _MAX_UNWRITTEN_BYTES // 2:
                    self._writer.submit(lambda: None).result()
                try:
                    load.deliver(place, self._entry(name, place.group))
                except OSError as error:
                    failure = error
        finally:
            if failure:
                logger.warning("Offloaded KV cannot be read, so it is computed again: %s", failure)
            load.close()

    def _entry(self, name: str, group: int) -> Bytes:
        data = self._unwritten.get(name)
        return self._store.read(name, self.pools[group].shape[1]) if data is None else data

    def _write_evicted(self, name: str) -> None:
        self._write(name, self._unwritten[name], time.time_ns())
        with self._lock:
            self._unwritten_bytes -= len(self._unwritten.pop(name))

    def _write_cached(self, cached: list[tuple[Key, Block]]) -> None:
        """The most valuable go first, in case time runs out, and are dated as the newest."""
        room, now = self._store.room, time.time_ns()
        for age, (key, block) in enumerate(reversed(cached)):
            row = self.pools[block.group][block.id]
            if len(row) <= room:
                room -= len(row)
                self._write(self._name(key), row, now - 1000 * age)

    def _write(self, name: str, data: Bytes, used_at_ns: int) -> None:
        try:
            self._store.write(name, data, used_at_ns)
        except OSError as error:
            if time.monotonic() >= self._quiet_until:
                self._quiet_until = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
                logger.warning("KV cannot be offloaded to %s: %s", self._store.folder, error)
