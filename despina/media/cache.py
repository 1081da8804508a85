"""Keeps pictures' embeddings by content, so that none is computed twice."""

import hashlib
import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from despina.formats.vision import Grid
from despina.protocol.step import Floats, PromptEmbeds


@dataclass(eq=False)
class Encoding:
    """A picture's tiles so far. If the request at work on it leaves, the next one goes on."""

    grid: Grid
    #: Each starts at 0, until a prompt gives it a place.
    tiles: list[PromptEmbeds] = field(default_factory=list)
    #: Held by whoever is adding tiles.
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def is_complete(self) -> bool:
        return len(self.tiles) == self.grid.num_tiles

    def add(self, rows: Floats) -> None:
        # Named by its values, so the prefix cache also knows it in another file or as embeds.
        self.tiles.append(PromptEmbeds(0, rows, hashlib.sha256(rows.data).digest()))


class EncodingCache:
    """Bounded in bytes; the least recently used go first. Safe to share between threads."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        # Those in use are shared too, whether or not there is room to keep them afterwards.
        self._living: WeakValueDictionary[bytes, Encoding] = WeakValueDictionary()
        self._kept_bytes: OrderedDict[Encoding, int] = OrderedDict()
        self._num_bytes = 0

    def find(self, key: bytes) -> Encoding | None:
        with self._lock:
            return self._living.get(key)

    def share(self, key: bytes, grid: Grid) -> Encoding:
        with self._lock:
            return self._living.setdefault(key, Encoding(grid))

    def keep(self, encoding: Encoding) -> None:
        num_bytes = sum(tile.rows.nbytes for tile in encoding.tiles)
        with self._lock:
            self._num_bytes -= self._kept_bytes.pop(encoding, 0)
            if 0 < num_bytes <= self._max_bytes:
                self._kept_bytes[encoding] = num_bytes
                self._num_bytes += num_bytes
            while self._num_bytes > self._max_bytes:
                self._num_bytes -= self._kept_bytes.popitem(last=False)[1]
