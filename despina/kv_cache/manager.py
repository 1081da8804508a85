"""Gives sequences their blocks: prefix hits, growth, copy-on-write forks, sessions and pins."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator

from despina.engine.request import Request, Sequence
from despina.kv_cache.hashes import extend_chain
from despina.kv_cache.pool import BlockPool


class BlockManager:
    def __init__(
        self, num_blocks: int, block_size: int, *, caching: bool = True, max_sessions: int = 256
    ) -> None:
        self.pool = BlockPool(num_blocks)
        self.block_size = block_size
        self._caching = caching
        self._max_sessions = max_sessions
        self._sessions: OrderedDict[str, list[bytes]] = OrderedDict()
        self._pinned: set[int] = set()
        self._pending_copies: list[tuple[int, int]] = []

    @property
    def num_pinned_blocks(self) -> int:
        return len(self._pinned)

    @property
    def num_sessions(self) -> int:
        return len(self._sessions)

    @property
    def max_tokens(self) -> int:
        """What one sequence could hold if it had the pool to itself."""
        return (self.pool.num_blocks - len(self._pinned)) * self.block_size

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def admit(self, sequence: Sequence) -> bool:
        """Gives a sequence without blocks its cached prefix and room for the rest, or nothing.

        All its tokens get room at once, so that a long prompt is never stranded halfway.
        """
        hashes = self._hashes(sequence, sequence.next_output // self.block_size)
        hits = list(self._cached_run(hashes))
        num_new = self.blocks_for(len(sequence.token_ids)) - len(hits)
        num_revived = sum(not self.pool.num_holders(block) for block in hits)
        if num_new + num_revived > self.pool.num_available:
            return False
        for block in hits:
            self.pool.hold(block)
        sequence.block_table = hits + [self.pool.allocate() for _ in range(num_new)]
        sequence.num_published_blocks = len(hits)
        sequence.num_computed_tokens = len(hits) * self.block_size
        return True

    def grow(self, sequence: Sequence, num_tokens: int) -> bool:
        """Lets the sequence write up to `num_tokens`, or changes nothing if there is no room."""
        table = sequence.block_table
        first = sequence.num_computed_tokens // self.block_size
        is_shared = first < len(table) and self.pool.num_holders(table[first]) > 1
        num_new = max(0, self.blocks_for(num_tokens) - len(table))
        if num_new + is_shared > self.pool.num_available:
            return False
        if is_shared:
            shared, table[first] = table[first], self.pool.allocate()
            self._pending_copies.append((shared, table[first]))
            self.pool.release(shared)
        table.extend(self.pool.allocate() for _ in range(num_new))
        return True

    def take_copies(self) -> list[tuple[int, int]]:
        """The (source, target) copies that must be made, in order, before the next run."""
        copies, self._pending_copies = self._pending_copies, []
        return copies

    def share(self, parent: Sequence, child: Sequence) -> None:
        child.block_table = parent.block_table[: self.blocks_for(parent.num_computed_tokens)]
        child.block_hashes = parent.block_hashes.copy()
        child.num_published_blocks = parent.num_published_blocks
        child.num_computed_tokens = parent.num_computed_tokens
        for block in child.block_table:
            self.pool.hold(block)

    def publish(self, sequence: Sequence) -> None:
        """Offers the sequence's newly filled blocks to later requests."""
        num_full = sequence.num_computed_tokens // self.block_size
        if not self._caching or num_full <= sequence.num_published_blocks:
            return
        hashes, table = self._hashes(sequence, num_full), sequence.block_table
        for index in range(sequence.num_published_blocks, num_full):
            table[index] = self.pool.publish(table[index], hashes[index])
        sequence.num_published_blocks = num_full

    def release(self, sequence: Sequence) -> None:
        """Takes back all of a sequence's blocks. The full ones stay cached."""
        self.publish(sequence)
        if sequence.request.session_id is not None and sequence.num_published_blocks:
            hashes = sequence.block_hashes[: sequence.num_published_blocks]
            self._remember_session(sequence.request.session_id, hashes)
        # The tail goes first, since a block is of no use without those before it.
        for block in reversed(sequence.block_table):
            self.pool.release(block)
        sequence.block_table = []
        sequence.num_published_blocks = sequence.num_computed_tokens = 0

    def prompt_hashes(self, request: Request) -> list[bytes]:
        """The hashes of the prompt's full blocks."""
        hashes: list[bytes] = []
        num_blocks = len(request.prompt_ids) // self.block_size
        extend_chain(hashes, request, request.prompt_ids, num_blocks, self.block_size)
        return hashes

    def pin(self, request: Request) -> None:
        """Keeps for good the cached blocks of a prompt that has just been computed."""
        hashes = self.prompt_hashes(request)
        for block in set(self._cached_run(hashes)) - self._pinned:
            self.pool.hold(block)
            self._pinned.add(block)

    def drop_session(self, session_id: str) -> None:
        self.pool.unfavour(reversed(self._sessions.pop(session_id, [])))

    def session_sizes(self) -> dict[str, int]:
        """How many of each session's blocks are still cached."""
        return {
            session_id: sum(1 for _ in self._cached_run(hashes))
            for session_id, hashes in self._sessions.items()
        }

    def check_integrity(self, sequences: Iterable[Sequence]) -> None:
        self.pool.check_integrity([self._pinned, *(each.block_table for each in sequences)])

    def _remember_session(self, session_id: str, hashes: list[bytes]) -> None:
        self.pool.favour(hashes)
        self.drop_session(session_id)
        self._sessions[session_id] = hashes
        if len(self._sessions) > self._max_sessions:
            self.drop_session(next(iter(self._sessions)))

    def _cached_run(self, hashes: list[bytes]) -> Iterator[int]:
        for block_hash in hashes:
            if (block := self.pool.find(block_hash)) is None:
                return
            yield block

    def _hashes(self, sequence: Sequence, num_blocks: int) -> list[bytes]:
        if not self._caching:
            return []
        hashes = sequence.block_hashes
        extend_chain(hashes, sequence.request, sequence.token_ids, num_blocks, self.block_size)
        return hashes[:num_blocks]
