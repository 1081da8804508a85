"""Which block is cached under which hash, and which idle one gives way when room is needed."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from typing import NamedTuple

from despina.kv_cache.spec import Place

_MAX_SEEN_HASHES = 2**16


class Block(NamedTuple):
    group: int
    id: int


class Key(NamedTuple):
    group: int
    block_hash: bytes


class PrefixIndex:
    def __init__(self, on_evict: Callable[[Key, Block], None]) -> None:
        """`on_evict` is called while the block still has its contents."""
        self._on_evict = on_evict
        self._blocks: dict[Key, Block] = {}
        self._keys: dict[Block, Key] = {}
        self._num_claims: Counter[Key] = Counter()
        self._num_favours: Counter[Key] = Counter()
        # The blocks that nobody holds, in the order in which they give way.
        self._expendable: OrderedDict[Block, None] = OrderedDict()
        self._ordinary: OrderedDict[Block, None] = OrderedDict()
        self._favoured: OrderedDict[Block, None] = OrderedDict()
        self._queues = (self._expendable, self._ordinary, self._favoured)
        self._seen: OrderedDict[bytes, None] = OrderedDict()

    def __contains__(self, block: Block) -> bool:
        return block in self._keys

    def find(self, key: Key) -> Block | None:
        return self._blocks.get(key)

    def find_all(self, hashes: list[bytes], places: Iterable[Place]) -> dict[Place, Block]:
        """Those that are cached, of a sequence with these hashes."""
        found = ((place, self.find_at(hashes, place)) for place in places)
        return {place: block for place, block in found if block}

    def find_at(self, hashes: list[bytes], place: Place) -> Block | None:
        return self.find(Key(place.group, hashes[place.number]))

    def idle_blocks(self) -> Iterator[Block]:
        return (block for queue in self._queues for block in queue)

    def worth_keeping(self) -> list[tuple[Key, Block]]:
        """What is cached and not expendable, the most valuable last."""
        held = self._keys.keys() - set(self.idle_blocks())
        return [(self._keys[block], block) for block in (*self._ordinary, *self._favoured, *held)]

    def add(self, key: Key, block: Block) -> Block:
        """Claims a place for a block that is held. Returns its twin, if that was here first."""
        twin = self._blocks.setdefault(key, block)
        self._keys[twin] = key
        self._num_claims[key] += 1
        return twin

    def withdraw(self, key: Key) -> Block | None:
        """Takes back one `add`. Returns the block if that was its last."""
        if self._num_claims[key] > 1:
            self._num_claims[key] -= 1
            return None
        return self._remove(key) if key in self._blocks else None

    def mark_idle(self, block: Block, is_expendable: bool = False) -> None:
        if self._keys[block] in self._num_favours:
            self._favoured[block] = None
        else:
            (self._expendable if is_expendable else self._ordinary)[block] = None

    def mark_held(self, block: Block) -> bool:
        """True if it was idle."""
        for queue in self._queues:
            if block in queue:
                del queue[block]
                return True
        return False

    def touch(self, keys: Iterable[Key]) -> None:
        """Makes those that are idle the most recently used, in this order."""
        for key in keys:
            if (block := self.find(key)) and self.mark_held(block):
                self.mark_idle(block)

    def evict(self) -> Block:
        queue = next(filter(None, self._queues))
        key = self._keys[block := next(iter(queue))]
        if queue is not self._expendable:
            self._on_evict(key, block)
        return self._remove(key)

    def favour(self, keys: Iterable[Key]) -> None:
        """These outlast all others, from when they are next released or touched."""
        self._num_favours.update(keys)

    def unfavour(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._num_favours[key] -= 1
            if not self._num_favours[key]:
                del self._num_favours[key]
                self.touch([key])

    def see(self, hashes: list[bytes]) -> int:
        """Notes a prompt, and says how many of its blocks an earlier one began with."""
        num_seen = sum(1 for _ in takewhile(self._seen.__contains__, hashes))
        for block_hash in reversed(hashes):
            self._seen[block_hash] = None
            self._seen.move_to_end(block_hash)
        while len(self._seen) > _MAX_SEEN_HASHES:
            self._seen.popitem(last=False)
        return num_seen

    def _remove(self, key: Key) -> Block:
        block = self._blocks.pop(key)
        del self._keys[block], self._num_claims[key]
        self.mark_held(block)
        return block
