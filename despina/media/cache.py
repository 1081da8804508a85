"""Keeps media's layouts and embeddings by content, so that none is computed twice."""

import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from despina.media.layout import Layout
from despina.protocol.step import Floats

_MAX_LAYOUTS = 1024


@dataclass(eq=False)
class Encoding:
    """A medium's embeddings so far. If the request at work on it leaves, the next one goes on."""

    #: By the number of the tower's run.
    rows: dict[int, Floats] = field(default_factory=dict)
    #: Held by whoever is adding rows.
    lock: threading.Lock = field(default_factory=threading.Lock)


class MediaCache:
    """Bounded; the least recently used go first. Safe to share between threads."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._layouts: OrderedDict[bytes, Layout] = OrderedDict()
        # Those in use are shared too, whether or not there is room to keep them afterwards.
        self._living: WeakValueDictionary[bytes, Encoding] = WeakValueDictionary()
        self._kept_bytes: OrderedDict[Encoding, int] = OrderedDict()
        self._num_bytes = 0

    def find_layout(self, key: bytes) -> Layout | None:
        with self._lock:
            return self._layouts.get(key)

    def keep_layout(self, key: bytes, layout: Layout) -> None:
        with self._lock:
            self._layouts[key] = layout
            self._layouts.move_to_end(key)
            if len(self._layouts) > _MAX_LAYOUTS:
                self._layouts.popitem(last=False)

    def share(self, key: bytes) -> Encoding:
        with self._lock:
            encoding = self._living.setdefault(key, Encoding())
            if encoding in self._kept_bytes:
                self._kept_bytes.move_to_end(encoding)
            return encoding

    def keep(self, encoding: Encoding) -> None:
        num_bytes = sum(rows.nbytes for rows in encoding.rows.copy().values())
        with self._lock:
            self._num_bytes -= self._kept_bytes.pop(encoding, 0)
            if 0 < num_bytes <= self._max_bytes:
                self._kept_bytes[encoding] = num_bytes
                self._num_bytes += num_bytes
            while self._num_bytes > self._max_bytes:
                self._num_bytes -= self._kept_bytes.popitem(last=False)[1]
