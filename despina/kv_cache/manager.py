"""Gives sequences their blocks: prefix hits, growth and forks.

Room is reserved ahead and blocks are taken step by step. So a long prompt is never stranded
halfway, and yet evicts no faster than it is computed.
"""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

from despina.kv_cache.connector import Connector, Loads
from despina.kv_cache.pool import BlockPool
from despina.kv_cache.prefix_index import Block, Key, PrefixIndex
from despina.kv_cache.retention import Pins, Sessions
from despina.kv_cache.sequence import CachedSequence
from despina.kv_cache.spec import FullAttention, KvStorage, Place, Recurrent
from despina.kv_cache.tables import BlockTable, CachePolicy, StateTable, Table
from despina.protocol.step import NO_BLOCK, Span, embeds_within

#: A shared prefix that is worth a second snapshot.
_LONG_PREFIX = 128


class KvCacheManager:
    def __init__(
        self, storage: KvStorage, policy: CachePolicy, max_bytes: int = sys.maxsize
    ) -> None:
        budget = min(storage.layout.budget_bytes, max_bytes)
        self.layout = replace(storage.layout, budget_bytes=budget)
        self.loads = Loads()
        self._storage = storage
        self._policy = policy
        self._tables: dict[CachedSequence, list[Table]] = {}
        self.clear()

    def clear(self) -> None:
        """Forgets all that is cached, and gives its memory back. No sequence may be admitted."""
        self.index = PrefixIndex(self.loads.offer)
        self.pool = BlockPool(self.layout, self._storage, self.index)
        self.pins = Pins(self.pool)
        self.sessions = Sessions(self.index, self.layout, self._policy.max_sessions)

    def resize(self, num_bytes: int) -> None:
        """Within the storage. Cached blocks give way; the caller has made room for held ones."""
        budget = min(num_bytes, self._storage.layout.budget_bytes)
        self.layout = replace(self.layout, budget_bytes=budget)
        self.pool.resize(self.layout)

    def peak_bytes(self, num_tokens: int) -> int:
        return self.layout.peak_bytes(num_tokens, self._policy.step_tokens)

    def fits(self, num_tokens: int, num_sequences: int = 1) -> bool:
        """Whether they could reach this length, sharing nothing, with the pool to themselves."""
        room = self.layout.budget_bytes - self.pins.num_bytes
        return num_sequences * self.peak_bytes(num_tokens) <= room

    def max_tokens(self) -> int:
        """The longest sequence that `fits`."""
        return self.layout.max_tokens(self._policy.step_tokens, set_aside=self.pins.num_bytes)

    def admit(self, sequence: CachedSequence) -> bool:
        """Gives a sequence without blocks its cached prefix and room for the rest, or nothing."""
        num_blocks, hits = self._cached_prefix(sequence, self._max_hit(sequence))
        if self._bytes_to_admit(sequence, hits) > self.pool.available_bytes:
            return False
        if not sequence.resume_points:
            sequence.resume_points = self._resume_points(sequence, num_blocks)
        self._resume(sequence, num_blocks, hits)
        self._start_load(sequence)
        return True

    def cached_tokens(self, sequence: CachedSequence) -> int:
        """How many a sequence would be spared, if it were admitted now."""
        return self._cached_prefix(sequence, self._max_hit(sequence))[0] * self.layout.block_size

    def could_admit(self, sequence: CachedSequence, without: Iterable[CachedSequence]) -> bool:
        """Whether there might be room for it if these others were released."""
        _, hits = self._cached_prefix(sequence, self._max_hit(sequence))
        freed = sum(
            each.reserved_bytes + self.pool.bytes_of(self._all_held(each)) for each in without
        )
        return self._bytes_to_admit(sequence, hits) <= self.pool.available_bytes + freed

    def grow(self, sequence: CachedSequence, num_tokens: int) -> bool:
        """Reserves room for up to `num_tokens`, or changes nothing if there is none."""
        return self.pool.reserve(sequence, self._missing_bytes(sequence, num_tokens))

    def prepare(self, sequence: CachedSequence, token_ids: list[int], num_outputs: int) -> Span:
        """Takes the blocks for the sequence's next tokens, for which it has grown."""
        request, start = sequence.request, sequence.num_computed_tokens
        end = start + len(token_ids)
        self.pool.reserve(sequence, 0)
        tables = [table.prepare(sequence, end) for table in self._tables.get(sequence, ())]
        self._reserve_rest(sequence)
        embeds = embeds_within(request.prompt_embeds, start, end)
        span = Span(token_ids, start, tables, num_outputs, request.adapter, embeds, request.cuts)
        if request.rope_positions is None:
            return span
        return replace(span, rope_positions=request.rope_positions)

    def look_ahead(self, sequence: CachedSequence, token_id: int, depth: int) -> Span | None:
        """For a draft head: one token, so far after the last. None if there is no room for it."""
        end = len(sequence.token_ids) + depth
        if not self.grow(sequence, end):
            return None
        self.pool.reserve(sequence, 0)
        tables = [
            table.prepare(sequence, end) if isinstance(table, BlockTable) else [NO_BLOCK]
            for table in self._tables[sequence]
        ]
        self._reserve_rest(sequence)
        return Span([token_id], end - 1, tables, 1, rope_positions=sequence.request.rope_positions)

    def commit(self, sequence: CachedSequence) -> None:
        """After a step, once `num_computed_tokens` counts the tokens that stand."""
        for table in self._tables.get(sequence, ()):
            table.commit(sequence)

    def share(self, parent: CachedSequence, child: CachedSequence) -> None:
        self.commit(parent)
        if parent.is_admitted:  # A beam may have been preempted while it waited for the others.
            self._tables[child] = [table.fork(parent) for table in self._tables[parent]]
            child.is_admitted = True
        child.block_hashes = parent.block_hashes.copy()
        child.resume_points = parent.resume_points.copy()
        child.num_computed_tokens = parent.num_computed_tokens

    def release(self, sequence: CachedSequence) -> None:
        """Takes back all of a sequence's blocks. The finished ones stay cached."""
        self.loads.end(sequence)
        self.commit(sequence)
        keys, request = self._worth_keeping(sequence), sequence.request
        num_blocks = sequence.num_computed_tokens // self.layout.block_size
        if keys and request.session_id is not None:
            self.sessions.remember(request.session_id, self._hashes(sequence, num_blocks), keys)
        if request.is_pinned:
            self.pins.add(self._cached_prefix(sequence, num_blocks)[1].values())
        for block in self._held(sequence):
            self.pool.release(block)
        self.index.touch(keys)
        self.pool.reserve(sequence, 0)
        self._tables.pop(sequence, None)
        sequence.is_admitted, sequence.num_computed_tokens = False, 0

    def receive_loads(self) -> None:
        """Copies in what connectors have delivered, and lets those sequences go on that can."""
        for load in self.loads.receive():
            sequence, before = load.sequence, load.sequence.num_computed_tokens
            num_blocks = self.layout.longest_prefix(load.num_blocks, load.blocks.get)
            if num_blocks * self.layout.block_size > before:
                for block in self._held(sequence):
                    self.pool.release(block)
                self._resume(sequence, num_blocks, load.blocks)
            self.loads.end(sequence, sequence.num_computed_tokens - before)
            self._start_load(sequence, after=load.connector)

    def save(self) -> None:
        """Offers connectors all that is cached, and waits until they have it."""
        self.loads.save(self.index)

    def close(self) -> None:
        self.loads.close(self.index)

    def block_of(self, sequence: CachedSequence, place: Place) -> Block | None:
        """None unless the sequence has finished this block, and still holds it."""
        tables = self._tables.get(sequence)
        return tables[place.group].find(sequence, place.number) if tables else None

    def check_integrity(self, sequences: Iterable[CachedSequence]) -> None:
        held = (block for each in sequences for block in self._all_held(each))
        self.pool.check_integrity([*self.pins.blocks, *held])

    def _max_hit(self, sequence: CachedSequence) -> int:
        return sequence.next_output // self.layout.block_size

    def _hashes(self, sequence: CachedSequence, num_blocks: int) -> list[bytes]:
        return [sequence.block_hash(each, self.layout.block_size) for each in range(num_blocks)]

    def _cached_prefix(
        self, sequence: CachedSequence, limit: int
    ) -> tuple[int, dict[Place, Block]]:
        hashes = self._hashes(sequence, limit if self._policy.is_enabled else 0)
        num_blocks = self.layout.longest_prefix(len(hashes), partial(self.index.find_at, hashes))
        return num_blocks, self.index.find_all(hashes, self.layout.needed(num_blocks))

    def _bytes_to_admit(self, sequence: CachedSequence, hits: Mapping[Place, Block]) -> int:
        # A window or a state moves on, so sharing those saves nothing for long.
        shared = (
            block
            for block in hits.values()
            if self.pool.num_holders(block)
            and isinstance(self.layout.groups[block.group].spec, FullAttention)
        )
        return self.peak_bytes(len(sequence.token_ids)) - self.pool.bytes_of(shared)

    def _resume_points(self, sequence: CachedSequence, num_cached: int) -> set[int]:
        """A little before the prompt's end, and where it parts from earlier prompts."""
        size, length = self.layout.block_size, len(sequence.token_ids)
        if sequence.request.is_pinned:
            return {length // size * size}
        points = {self.layout.resume_point(length)}
        if all(isinstance(spec, FullAttention) for spec, _ in self.layout.groups):
            return points
        parting = size * self.index.see(self._hashes(sequence, self._max_hit(sequence)))
        # Two users of one system prompt may also begin their questions with the same words.
        if parting - num_cached * size > _LONG_PREFIX:
            points.add(parting - size)
        return points | {parting}

    def _resume(
        self, sequence: CachedSequence, num_blocks: int, blocks: Mapping[Place, Block]
    ) -> None:
        sequence.is_admitted = True
        self._tables[sequence] = [
            (StateTable if isinstance(spec, Recurrent) else BlockTable)(
                group, self.pool, self._policy
            )
            for group, (spec, _) in enumerate(self.layout.groups)
        ]
        sequence.num_computed_tokens = num_blocks * self.layout.block_size
        sequence.resume_points.add(sequence.num_computed_tokens)
        for table in self._tables.get(sequence, ()):
            table.resume(num_blocks, blocks)
        self.commit(sequence)
        self._reserve_rest(sequence)

    def _held(self, sequence: CachedSequence) -> list[Block]:
        return [block for table in self._tables.get(sequence, ()) for block in table.held()]

    def _all_held(self, sequence: CachedSequence) -> list[Block]:
        return [*self.loads.held_for(sequence), *self._held(sequence)]

    def _missing_bytes(self, sequence: CachedSequence, num_tokens: int) -> int:
        tables = self._tables.get(sequence, ())
        return sum(table.block_bytes * table.num_missing(sequence, num_tokens) for table in tables)

    def _reserve_rest(self, sequence: CachedSequence) -> None:
        room = sequence.reserved_bytes + self.pool.available_bytes
        self.pool.reserve(
            sequence, min(room, self._missing_bytes(sequence, len(sequence.token_ids)))
        )

    def _worth_keeping(self, sequence: CachedSequence) -> list[Key]:
        """The tail comes first, since a block is of no use without those before it."""
        if not self._policy.is_enabled:
            return []
        places = [
            (number, group)
            for group, table in enumerate(self._tables.get(sequence, ()))
            for number in table.worth_keeping(sequence)
        ]
        return [
            Key(group, sequence.block_hash(number, self.layout.block_size))
            for number, group in sorted(places, reverse=True)
        ]

    def _start_load(self, sequence: CachedSequence, after: Connector | None = None) -> None:
        if self.loads.connectors:
            hashes = self._hashes(sequence, self._max_hit(sequence))
            self.loads.start(sequence, hashes, self.pool, self.index, after)
