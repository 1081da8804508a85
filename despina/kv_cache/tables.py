"""One sequence's blocks in one group, through the cycle of a step: prepare, run, commit."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from despina.kv_cache.pool import BlockPool
from despina.kv_cache.prefix_index import Block, Key
from despina.kv_cache.sequence import CachedSequence
from despina.kv_cache.spec import Place
from despina.protocol.step import LOGGED, MAX_LOGGED, NO_BLOCK


@dataclass(frozen=True, slots=True)
class CachePolicy:
    is_enabled: bool = True
    max_sessions: int = 256
    #: The most tokens that one sequence computes in a step.
    step_tokens: int = 512
    #: Recurrent state is saved this often, so that the end of any reply is near a snapshot.
    snapshot_interval: int = 64
    #: Otherwise each such snapshot replaces the one before it.
    keeps_every_snapshot: bool = False


class Table(ABC):
    def __init__(self, group: int, pool: BlockPool, policy: CachePolicy) -> None:
        self._group = group
        self._pool = pool
        self._policy = policy
        self._layout = pool.layout
        self._block_size = pool.layout.block_size
        self._spec, self.block_bytes = pool.layout.groups[group]

    @abstractmethod
    def resume(self, num_blocks: int, blocks: Mapping[Place, Block]) -> None:
        """Starts an empty table after a prefix, and holds those of its blocks that it needs."""

    @abstractmethod
    def fork(self, sequence: CachedSequence) -> Self:
        """A table that shares what has been computed."""

    @abstractmethod
    def num_missing(self, sequence: CachedSequence, num_tokens: int) -> int:
        """The most blocks that it needs, beyond those that it holds, to reach this length."""

    @abstractmethod
    def prepare(self, sequence: CachedSequence, end: int) -> list[int]:
        """Takes the blocks that a span up to `end` writes to, and gives the span's table."""

    @abstractmethod
    def commit(self, sequence: CachedSequence) -> None:
        """Caches what is newly computed, and lets go of what is no longer needed."""

    @abstractmethod
    def held(self) -> list[Block]: ...

    @abstractmethod
    def find(self, sequence: CachedSequence, number: int) -> Block | None:
        """The sequence's block of this number, if it is finished and held."""

    @abstractmethod
    def worth_keeping(self, sequence: CachedSequence) -> Iterable[int]:
        """The numbers of the blocks that a later prompt is likely to need."""

    def _key(self, sequence: CachedSequence, number: int) -> Key:
        return Key(self._group, sequence.block_hash(number, self._block_size))


class BlockTable(Table):
    """An attention group's. Behind a sliding window its blocks are let go."""

    def __init__(self, group: int, pool: BlockPool, policy: CachePolicy) -> None:
        super().__init__(group, pool, policy)
        self._ids: list[int] = []
        self._first_held = 0
        self._num_published = 0

    def resume(self, num_blocks: int, blocks: Mapping[Place, Block]) -> None:
        self._first_held = self._num_published = self._first_needed(num_blocks * self._block_size)
        places = (Place(self._group, number) for number in range(self._first_held, num_blocks))
        self._ids = [NO_BLOCK] * self._first_held
        self._ids += [self._pool.hold(blocks[place]).id for place in places]

    def fork(self, sequence: CachedSequence) -> Self:
        child = type(self)(self._group, self._pool, self._policy)
        child._ids = self._ids[: self._layout.blocks_for(sequence.num_computed_tokens)]
        child._first_held, child._num_published = self._first_held, self._num_published
        for block in child.held():
            self._pool.hold(block)
        return child

    def num_missing(self, sequence: CachedSequence, num_tokens: int) -> int:
        peak = self._layout.peak_blocks(self._spec, num_tokens, self._policy.step_tokens)
        length = min(self._layout.blocks_for(num_tokens), self._first_held + peak)
        return max(0, length - len(self._ids)) + self._writes_to_shared(sequence)

    def prepare(self, sequence: CachedSequence, end: int) -> list[int]:
        if self._writes_to_shared(sequence):
            number = sequence.num_computed_tokens // self._block_size
            self._ids[number] = self._pool.copy(self._block(number)).id
        while len(self._ids) < self._layout.blocks_for(end):
            self._ids.append(self._pool.allocate(self._group).id)
        return self._ids

    def commit(self, sequence: CachedSequence) -> None:
        computed = sequence.num_computed_tokens
        while self._policy.is_enabled and self._num_published < computed // self._block_size:
            number = self._num_published
            twin = self._pool.publish(self._block(number), self._key(sequence, number))
            self._ids[number] = twin.id
            self._num_published += 1
        while self._first_held < self._first_needed(self._layout.resume_point(computed)):
            number = self._first_held
            is_wanted = any(number in window for window in self._resumable_windows(sequence))
            self._pool.release(self._block(number), is_expendable=not is_wanted)
            self._ids[number] = NO_BLOCK
            self._first_held += 1

    def held(self) -> list[Block]:
        return [Block(self._group, id) for id in self._ids[self._first_held :]]

    def find(self, sequence: CachedSequence, number: int) -> Block | None:
        is_held = self._first_held <= number < sequence.num_computed_tokens // self._block_size
        return self._block(number) if is_held else None

    def worth_keeping(self, sequence: CachedSequence) -> Iterable[int]:
        last_window = range(self._first_held, self._num_published)
        return set(last_window).union(*self._resumable_windows(sequence))

    def _resumable_windows(self, sequence: CachedSequence) -> list[range]:
        return [
            range(self._first_needed(point), min(point // self._block_size, self._num_published))
            for point in sequence.resume_points
        ]

    def _writes_to_shared(self, sequence: CachedSequence) -> bool:
        number = sequence.num_computed_tokens // self._block_size
        return number < len(self._ids) and self._pool.num_holders(self._block(number)) > 1

    def _first_needed(self, position: int) -> int:
        return self._spec.first_needed(position, self._block_size)

    def _block(self, number: int) -> Block:
        return Block(self._group, self._ids[number])


class StateTable(Table):
    """The recurrent group's. A step never writes to the slot that it reads.

    So a step can be run again, and forks and snapshots share a slot with no copy. A draft's tokens
    go in a slot's log, of which the next step replays only those that were accepted.
    """

    def __init__(self, group: int, pool: BlockPool, policy: CachePolicy) -> None:
        super().__init__(group, pool, policy)
        self._state: Block | None = None
        #: The tokens of its log that have been accepted.
        self._num_replayed = 0
        #: Kept for the next step, or its memory could pass between groups at every token.
        self._spare: Block | None = None
        #: This step's slots, by the number of tokens after which each is written.
        self._targets: dict[int, Block] = {}
        #: The positions of the latest snapshots. The last is soon the only one that is needed.
        self._latest: list[int] = []

    def resume(self, num_blocks: int, blocks: Mapping[Place, Block]) -> None:
        if num_blocks:
            snapshot = blocks[Place(self._group, num_blocks - 1)]
            self._targets = {num_blocks * self._block_size: self._pool.hold(snapshot)}

    def fork(self, sequence: CachedSequence) -> Self:
        child = type(self)(self._group, self._pool, self._policy)
        child._state = self._state and self._pool.hold(self._state)
        child._num_replayed = self._num_replayed
        child._latest = self._latest.copy()
        return child

    def num_missing(self, sequence: CachedSequence, num_tokens: int) -> int:
        for_drafts = (num_tokens - len(sequence.token_ids)) // (1 + MAX_LOGGED)
        peak = self._layout.peak_blocks(self._spec, num_tokens, self._policy.step_tokens)
        return max(0, peak + for_drafts - len(self.held()))

    def prepare(self, sequence: CachedSequence, end: int) -> list[int]:
        start = sequence.num_computed_tokens
        # The state may come to rest after the last real token, or after any draft.
        last_real = min(end, len(sequence.token_ids))
        for position in range(last_real, end + 1, 1 + MAX_LOGGED):
            self._targets[position] = self._spare or self._pool.allocate(self._group)
            self._spare = None
        # A snapshot is never worth a preemption.
        for position in self._snapshots_within(sequence, start, end):
            if position not in self._targets and self._pool.available_bytes >= self.block_bytes:
                self._targets[position] = self._pool.allocate(self._group)
        targets = [NO_BLOCK] * (last_real - start) + [LOGGED] * (end - last_real)
        for position, slot in self._targets.items():
            targets[position - start - 1] = slot.id
        return [self._state.id if self._state else NO_BLOCK, self._num_replayed, *targets]

    def commit(self, sequence: CachedSequence) -> None:
        computed = sequence.num_computed_tokens
        resting = max((each for each in self._targets if each <= computed), default=None)
        for position in sorted(self._targets):
            slot = self._targets.pop(position)
            if position <= computed and self._is_snapshot(sequence, position):
                cached = self._pool.publish(self._pool.hold(slot), self._key_at(sequence, position))
                self._latest.append(position)
                if position == computed:  # Otherwise it needs its own log, which a twin lacks.
                    slot, cached = cached, slot
                self._pool.release(cached)
            if position != resting:
                self._put_aside(slot)
            else:
                if self._state:
                    self._put_aside(self._state)
                self._state, self._num_replayed = slot, computed - position
        while len(self._latest) > 1 and self._latest[1] <= self._layout.resume_point(computed):
            position = self._latest.pop(0)
            if not (position in sequence.resume_points or self._policy.keeps_every_snapshot):
                self._pool.withdraw(self._key_at(sequence, position))

    def held(self) -> list[Block]:
        return [slot for slot in (self._state, self._spare, *self._targets.values()) if slot]

    def find(self, sequence: CachedSequence, number: int) -> Block | None:
        is_current = (number + 1) * self._block_size == sequence.num_computed_tokens
        return self._state if is_current and not self._num_replayed else None

    def worth_keeping(self, sequence: CachedSequence) -> Iterable[int]:
        positions = sequence.resume_points.union(self._latest)
        computed = sequence.num_computed_tokens
        return [each // self._block_size - 1 for each in positions if 0 < each <= computed]

    def _is_snapshot(self, sequence: CachedSequence, position: int) -> bool:
        is_due = position in sequence.resume_points or not position % self._policy.snapshot_interval
        return is_due and self._policy.is_enabled

    def _snapshots_within(self, sequence: CachedSequence, start: int, end: int) -> list[int]:
        """Most wanted first. One that a later one in this span would replace is left out."""
        edges = range(end - end % self._block_size, start, -self._block_size)
        due = [position for position in edges if self._is_snapshot(sequence, position)]
        wanted = [position for position in due if position in sequence.resume_points]
        return wanted + (due if self._policy.keeps_every_snapshot else due[:1])

    def _put_aside(self, slot: Block) -> None:
        if self._spare is None and self._pool.is_private(slot):
            self._spare = slot
        else:
            self._pool.release(slot)

    def _key_at(self, sequence: CachedSequence, position: int) -> Key:
        return self._key(sequence, position // self._block_size - 1)
