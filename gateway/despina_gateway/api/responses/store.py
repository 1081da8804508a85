"""Finished responses, each with the conversation that led to it. They live in memory only."""

from collections import OrderedDict
from typing import NamedTuple


class Stored(NamedTuple):
    """Held as JSON, so that its size is known."""

    response: bytes
    #: All the items before the response's own, so that it needs no older one that may be gone.
    history: bytes

    @property
    def num_bytes(self) -> int:
        return len(self.response) + len(self.history)


class ResponseStore:
    """Bounded in count and in bytes. The least recently used go first."""

    def __init__(self, max_count: int, max_bytes: int) -> None:
        self._max_count = max_count
        self._max_bytes = max_bytes
        self._entries: OrderedDict[str, Stored] = OrderedDict()
        self._num_bytes = 0

    def put(self, response_id: str, entry: Stored) -> bool:
        """False if it can never fit, in which case nothing is evicted for it."""
        if entry.num_bytes > self._max_bytes or not self._max_count:
            return False
        self._entries[response_id] = entry
        self._num_bytes += entry.num_bytes
        while len(self._entries) > self._max_count or self._num_bytes > self._max_bytes:
            self.delete(next(iter(self._entries)))
        return True

    def get(self, response_id: str) -> Stored | None:
        if entry := self._entries.get(response_id):
            self._entries.move_to_end(response_id)
        return entry

    def delete(self, response_id: str) -> bool:
        if entry := self._entries.pop(response_id, None):
            self._num_bytes -= entry.num_bytes
        return entry is not None
