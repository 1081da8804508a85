"""Who holds each KV block, and which idle block gives way when room is needed."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class BlockPool:
    """A block is in exactly one state: held, idle but cached under a hash, or free."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._holders: dict[int, int] = {}
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}
        # Blocks from here on were never used, so their pages cost no memory yet.
        self._num_touched = 0
        self._free: list[int] = []
        # Least recently used first. Favoured blocks give way only when no other is left.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._idle_favoured: OrderedDict[int, None] = OrderedDict()
        self._favoured: Counter[bytes] = Counter()

    @property
    def num_held(self) -> int:
        return len(self._holders)

    @property
    def num_available(self) -> int:
        return self.num_blocks - len(self._holders)

    @property
    def num_idle(self) -> int:
        return len(self._idle) + len(self._idle_favoured)

    def num_holders(self, block: int) -> int:
        return self._holders.get(block, 0)

    def find(self, block_hash: bytes) -> int | None:
        return self._block_by_hash.get(block_hash)

    def allocate(self) -> int:
        """Holds a block to write to. The caller has checked `num_available`."""
        if self._free:
            block = self._free.pop()
        elif self._num_touched < self.num_blocks:
            block = self._num_touched
            self._num_touched += 1
        else:
            block, _ = (self._idle or self._idle_favoured).popitem(last=False)
            del self._block_by_hash[self._hash_by_block.pop(block)]
        self._holders[block] = 1
        return block

    def hold(self, block: int) -> None:
        """Adds a holder to a block that is held or cached."""
        self._idle.pop(block, None)
        self._idle_favoured.pop(block, None)
        self._holders[block] = self.num_holders(block) + 1

    def release(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            return
        del self._holders[block]
        if (block_hash := self._hash_by_block.get(block)) is None:
            self._free.append(block)
        else:
            (self._idle_favoured if block_hash in self._favoured else self._idle)[block] = None

    def publish(self, block: int, block_hash: bytes) -> int:
        """Caches a full block. If its twin is already cached, the holder moves to the twin."""
        twin = self._block_by_hash.setdefault(block_hash, block)
        self._hash_by_block[twin] = block_hash
        if twin != block:
            self.hold(twin)
            self.release(block)
        return twin

    def favour(self, hashes: Iterable[bytes]) -> None:
        """Marks blocks that are still held, so that they outlast others once they are idle."""
        self._favoured.update(hashes)

    def unfavour(self, hashes: Iterable[bytes]) -> None:
        for block_hash in hashes:
            self._favoured[block_hash] -= 1
            if self._favoured[block_hash]:
                continue
            del self._favoured[block_hash]
            block = self.find(block_hash)
            if block is not None and block in self._idle_favoured:
                self._idle[block] = self._idle_favoured.pop(block)

    def check_integrity(self, tables: Iterable[Iterable[int]]) -> None:
        """Raises unless these tables account for every holder, and every block has one state."""
        states = [*self._holders, *self._idle, *self._idle_favoured, *self._free]
        if sorted(states) != list(range(self._num_touched)):
            raise AssertionError("a block is lost, or is in two states")
        if Counter(block for table in tables for block in table) != Counter(self._holders):
            raise AssertionError("the holder counts differ from the block tables")
        if {block: key for key, block in self._block_by_hash.items()} != self._hash_by_block:
            raise AssertionError("the two sides of the prefix index differ")
