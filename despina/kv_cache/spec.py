"""What a model's layers keep for a sequence. Layers with equal specs form a group."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

_LONGEST_SEQUENCE = 2**30
_RECURRENT_SLOTS = 2  # A step reads one and writes the other.


@dataclass(frozen=True, slots=True)
class FullAttention:
    def first_needed(self, position: int, block_size: int) -> int:
        """The first block that is needed to go on from this position."""
        return 0


@dataclass(frozen=True, slots=True)
class SlidingWindow:
    #: The tokens that a token sees, itself included.
    window: int

    def first_needed(self, position: int, block_size: int) -> int:
        return max(0, position + 1 - self.window) // block_size


@dataclass(frozen=True, slots=True)
class Recurrent:
    """Its blocks are slots of state. The state after a block of tokens is cached as that block."""

    def first_needed(self, position: int, block_size: int) -> int:
        return max(0, position // block_size - 1)


Spec = FullAttention | SlidingWindow | Recurrent


class Group(NamedTuple):
    spec: Spec
    #: One block of all the group's layers.
    block_bytes: int


class Place(NamedTuple):
    """A sequence's `number`th block in a group."""

    group: int
    number: int


@dataclass(frozen=True, slots=True)
class KvLayout:
    #: A recurrent group, if there is one, comes last.
    groups: tuple[Group, ...]
    block_size: int
    #: For all groups together.
    budget_bytes: int
    #: The next turn of a chat may differ in this many last tokens: templates rewrite them.
    rewritten_tokens: int = 16

    @property
    def is_recurrent(self) -> bool:
        return isinstance(self.groups[-1].spec, Recurrent)

    @property
    def block_bytes(self) -> int:
        """The unit in which sizes are reported: a block of every attention layer, if any."""
        sizes = [size for spec, size in self.groups if not isinstance(spec, Recurrent)]
        return sum(sizes) or self.groups[0].block_bytes

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def resume_point(self, num_tokens: int) -> int:
        """The last position from which any next turn after these tokens can go on."""
        return max(0, num_tokens - self.rewritten_tokens - 1) // self.block_size * self.block_size

    def peak_blocks(self, spec: Spec, num_tokens: int, step_tokens: int) -> int:
        """The most that a sequence holds on its way to this length, in steps of this size."""
        if isinstance(spec, Recurrent):
            return _RECURRENT_SLOTS
        if isinstance(spec, SlidingWindow):
            # The window of the resume point is held too, and neither end is on a block's edge.
            reach = spec.window + self.rewritten_tokens + step_tokens + 2 * self.block_size
            num_tokens = min(num_tokens, reach)
        return self.blocks_for(num_tokens)

    def peak_bytes(self, num_tokens: int, step_tokens: int) -> int:
        return sum(
            size * self.peak_blocks(spec, num_tokens, step_tokens) for spec, size in self.groups
        )

    def max_tokens(self, step_tokens: int, set_aside: int = 0) -> int:
        """The longest sequence that fits in the budget, less these bytes."""
        lengths, room = range(1, _LONGEST_SEQUENCE + 1), self.budget_bytes - set_aside
        return bisect_right(lengths, room, key=lambda length: self.peak_bytes(length, step_tokens))

    def needed(self, num_blocks: int) -> list[Place]:
        """All that it takes to go on after this many blocks of tokens."""
        position = num_blocks * self.block_size
        return [
            Place(group, number)
            for group, (spec, _) in enumerate(self.groups)
            for number in range(spec.first_needed(position, self.block_size), num_blocks)
        ]

    def longest_prefix(self, num_blocks: int, has: Callable[[Place], object]) -> int:
        """The most blocks, up to this many, for which all that is `needed` is at hand."""
        longest, last_missing = 0, [-1] * len(self.groups)
        for number in range(num_blocks):
            position, is_whole = (number + 1) * self.block_size, True
            for group, (spec, _) in enumerate(self.groups):
                if not has(Place(group, number)):
                    if isinstance(spec, FullAttention):
                        return longest
                    last_missing[group] = number
                is_whole &= last_missing[group] < spec.first_needed(position, self.block_size)
            longest = number + 1 if is_whole else longest
        return longest


class KvStorage(Protocol):
    """A runner's tensors. Each group has room for as many blocks as the whole budget holds."""

    @property
    def layout(self) -> KvLayout: ...

    def copy_block(self, group: int, source: int, target: int) -> None:
        """For a fork that is about to write to a block that it shares."""

    def touch_block(self, group: int, block: int) -> None:
        """Has the system give an unused block its memory now, if the storage can."""

    def discard_block(self, group: int, block: int) -> None:
        """Gives a block's memory back to the system, because another group needs the budget."""

    def clear(self) -> None:
        """Forgets every block."""
