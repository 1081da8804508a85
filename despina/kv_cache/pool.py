"""Who holds each block. All groups draw on one budget of bytes.

A block is held, idle but cached, free, or without memory. The first three together never exceed
the budget: a group that needs more takes the memory of another's free block.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Protocol

from despina.kv_cache.prefix_index import Block, Key, PrefixIndex
from despina.kv_cache.spec import KvLayout, KvStorage, Place

#: The most memory that is made ready before it is needed.
_MAX_SPARE_BYTES = 2**28


class Owner(Protocol):
    reserved_bytes: int


class BlockPool:
    def __init__(self, layout: KvLayout, storage: KvStorage, index: PrefixIndex) -> None:
        self.layout = layout
        self.held_bytes = 0
        #: Promised to sequences that have not taken their blocks yet.
        self.reserved_bytes = 0
        #: By group.
        self.num_held = [0] * len(self.layout.groups)
        self._most_held = [0] * len(self.layout.groups)
        self._storage = storage
        self._index = index
        self._sizes = [group.block_bytes for group in self.layout.groups]
        self._holders: dict[Block, int] = {}
        self._free: list[list[Block]] = [[] for _ in self._sizes]
        self._discarded: list[list[Block]] = [[] for _ in self._sizes]
        # A group's blocks from here on were never used, so their pages cost no memory yet.
        self._num_touched = [0] * len(self._sizes)
        self._resident_bytes = 0
        storage.clear()

    @property
    def available_bytes(self) -> int:
        return self.layout.budget_bytes - self.held_bytes - self.reserved_bytes

    def reserve(self, owner: Owner, num_bytes: int) -> bool:
        """Sets what is promised to this owner, or changes nothing if there is no room."""
        more = num_bytes - owner.reserved_bytes
        if more > self.available_bytes:
            return False
        self.reserved_bytes += more
        owner.reserved_bytes = num_bytes
        return True

    def resize(self, layout: KvLayout) -> None:
        """To another budget, which covers what is held and promised."""
        self.layout = layout
        while self._resident_bytes > layout.budget_bytes:
            self._reclaim()

    def bytes_of(self, blocks: Iterable[Block | Place]) -> int:
        return sum(self._sizes[block.group] for block in blocks)

    def num_idle(self, group: int) -> int:
        unused = len(self._free[group]) + len(self._discarded[group])
        return self._num_touched[group] - self.num_held[group] - unused

    def num_holders(self, block: Block) -> int:
        return self._holders.get(block, 0)

    def is_private(self, block: Block) -> bool:
        """Whether its one holder may overwrite it."""
        return self._holders[block] == 1 and block not in self._index

    def allocate(self, group: int) -> Block:
        """Holds a block to write to. The caller has made sure of the room."""
        size, free = self._sizes[group], self._free[group]
        while not free and self._resident_bytes + size > self.layout.budget_bytes:
            self._reclaim()
        return self.hold(free.pop() if free else self._without_memory(group))

    def add_spare(self) -> bool:
        """Gives a free block its memory, until there are as many as were ever held at once.

        In some virtual machines, fresh pages would otherwise take a tenth of a prompt's time.
        """
        for group, (size, free) in enumerate(zip(self._sizes, self._free, strict=True)):
            wanted = min(self._most_held[group], _MAX_SPARE_BYTES // len(self._sizes) // size)
            if len(free) < wanted and self._resident_bytes + size <= self.layout.budget_bytes:
                free.append(block := self._without_memory(group))
                self._storage.touch_block(*block)
                return True
        return False

    def copy(self, shared: Block) -> Block:
        """Moves one holder to a copy of its own."""
        block = self.allocate(shared.group)
        self._storage.copy_block(shared.group, shared.id, block.id)
        self.release(shared)
        return block

    def hold(self, block: Block) -> Block:
        if block not in self._holders:
            self._index.mark_held(block)
            self._count(block, +1)
        self._holders[block] = self.num_holders(block) + 1
        return block

    def release(self, block: Block, is_expendable: bool = False) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            return
        del self._holders[block]
        self._count(block, -1)
        if block in self._index:
            self._index.mark_idle(block, is_expendable)
        else:
            self._free[block.group].append(block)

    def publish(self, block: Block, key: Key) -> Block:
        """Caches a finished block. If its twin is already cached, the holder moves to the twin."""
        twin = self._index.add(key, block)
        if twin != block:
            self.hold(twin)
            self.release(block)
        return twin

    def withdraw(self, key: Key) -> None:
        """Undoes a `publish`. The block stays cached if someone else has published it too."""
        if (block := self._index.withdraw(key)) and block not in self._holders:
            self._free[block.group].append(block)

    def check_integrity(self, held: Iterable[Block]) -> None:
        """Raises unless these account for every holder, and every block has one state."""
        free = [block for blocks in self._free for block in blocks]
        resident = [*self._holders, *self._index.idle_blocks(), *free]
        discarded = [block for blocks in self._discarded for block in blocks]
        touched = [(g, id) for g, count in enumerate(self._num_touched) for id in range(count)]
        if sorted(resident + discarded) != touched:
            raise AssertionError("a block is lost, or is in two states")
        if Counter(held) != Counter(self._holders):
            raise AssertionError("the holder counts differ from the tables")
        if any(block in self._index for block in free + discarded):
            raise AssertionError("a free block is in the prefix index")
        if self.bytes_of(resident) > self.layout.budget_bytes or self.available_bytes < 0:
            raise AssertionError("the budget is overdrawn")

    def _without_memory(self, group: int) -> Block:
        """Takes such a block, and counts the memory that it is about to get."""
        self._resident_bytes += self._sizes[group]
        if self._discarded[group]:
            return self._discarded[group].pop()
        self._num_touched[group] += 1
        return Block(group, self._num_touched[group] - 1)

    def _count(self, block: Block, change: int) -> None:
        group = block.group
        self.num_held[group] += change
        self._most_held[group] = max(self._most_held[group], self.num_held[group])
        self.held_bytes += change * self._sizes[group]

    def _reclaim(self) -> None:
        if free := next(filter(None, self._free), None):
            self._storage.discard_block(*(block := free.pop()))
            self._discarded[block.group].append(block)
            self._resident_bytes -= self._sizes[block.group]
        else:
            block = self._index.evict()
            self._free[block.group].append(block)
