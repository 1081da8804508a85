"""The two ways in which a request keeps its blocks cached beyond their turn."""

from collections import OrderedDict
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from despina.kv_cache.pool import BlockPool
from despina.kv_cache.prefix_index import Block, Key, PrefixIndex
from despina.kv_cache.spec import KvLayout


class _Session(NamedTuple):
    block_hashes: list[bytes]
    favoured: list[Key]


class Sessions:
    """The blocks of a session's latest turn give way last. The oldest session is dropped first."""

    def __init__(self, index: PrefixIndex, layout: KvLayout, max_sessions: int) -> None:
        self._index = index
        self._layout = layout
        self._max_sessions = max_sessions
        self._sessions: OrderedDict[str, _Session] = OrderedDict()

    def __len__(self) -> int:
        return len(self._sessions)

    def remember(self, session_id: str, block_hashes: list[bytes], keys: list[Key]) -> None:
        self._index.favour(keys)
        self.drop(session_id)
        self._sessions[session_id] = _Session(block_hashes, keys)
        if len(self._sessions) > self._max_sessions:
            self.drop(next(iter(self._sessions)))

    def drop(self, session_id: str) -> None:
        if session := self._sessions.pop(session_id, None):
            self._index.unfavour(session.favoured)

    def sizes(self) -> dict[str, int]:
        """After how many blocks each session could go on."""
        return {
            name: self._layout.longest_prefix(len(hashes), partial(self._index.find_at, hashes))
            for name, (hashes, _) in self._sessions.items()
        }


class Pins:
    """Blocks that are held for good."""

    def __init__(self, pool: BlockPool) -> None:
        self.blocks: set[Block] = set()
        self.num_bytes = 0
        self._pool = pool

    def add(self, blocks: Iterable[Block]) -> None:
        new = set(blocks) - self.blocks
        self.blocks.update(map(self._pool.hold, new))
        self.num_bytes += self._pool.bytes_of(new)
