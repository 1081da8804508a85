"""What a family's processor makes of one medium. The rest of the server knows no more than this."""

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from despina.errors import invalid
from despina.formats.vision import Grid
from despina.isolation import OverLimit, ProcessLimits, isolated
from despina.protocol.tensors import Tensors

_T = TypeVar("_T")
_LIMITS = ProcessLimits(cpu_seconds=60, memory_bytes=4 * 2**30)


class Slots(NamedTuple):
    """Placeholder tokens in a row, whose embeddings one run of the tower gives."""

    token_id: int
    length: int
    #: They take the next rows of the same run as the slots before them.
    continues: bool = False
    #: They see each other, and not only those before them.
    is_joint: bool = False
    #: If set, rope positions are those of a grid that is this wide.
    rope_columns: int | None = None


#: Text, which may spell special tokens, or a token's id, or slots.
Part = str | int | Slots


@dataclass(frozen=True)
class Layout:
    #: What stands in the prompt, in the place of the medium's marker.
    parts: Sequence[Part]
    #: Equal only where every run of the tower is fed the same.
    digest: bytes
    #: Given the file and the numbers of some runs, yields each one's feeds, in order.
    feeds: Callable[[bytes, Collection[int]], Iterator[Tensors]] | None = None
    #: None if its embeddings cannot be handed to a caller, who could not say how they lie.
    grid: Grid | None = None

    @property
    def slots(self) -> list[Slots]:
        return [part for part in self.parts if isinstance(part, Slots)]

    @property
    def num_runs(self) -> int:
        return sum(not slots.continues for slots in self.slots)

    @property
    def num_slots(self) -> int:
        return sum(slots.length for slots in self.slots)

    def read_feeds(self, data: bytes, runs: Collection[int]) -> Generator[Tensors, None, None]:
        """Decodes the file again, so that a waiting request need hold no more than that."""
        assert self.feeds
        return decoded_apart(self.feeds, data, runs)


def decoded_apart(
    task: Callable[..., Iterator[_T]], *arguments: object
) -> Generator[_T, None, None]:
    """Runs what reads a caller's file in a process of its own. Close it to leave it early."""
    try:
        yield from isolated(_LIMITS, task, *arguments)
    except OverLimit:
        raise invalid(
            f"A file is damaged, or takes more than {_LIMITS.cpu_seconds} seconds or "
            f"{_LIMITS.memory_bytes // 2**30} GiB to decode. Save it again, or make it smaller."
        ) from None
