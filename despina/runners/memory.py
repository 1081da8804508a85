"""How large a KV pool is, and memory that costs nothing until it is touched."""

import contextlib
import mmap
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from despina.errors import SetupError
from despina.kv_cache.spec import Group, KvLayout, Recurrent
from despina.machine import default_kv_bytes
from despina.settings import DecoderSettings

_MAX_BLOCKS = 2**20
_HUGE_PAGE = 2 * 2**20
_MAP_NORESERVE = 0x4000
_MIN_CACHED_CONTEXTS = 64
#: Its state, its drafts and the snapshots of a few turns.
_SLOTS_IN_A_CONTEXT = 32


def plan_layout(
    groups: tuple[Group, ...], settings: DecoderSettings, context_length: int, weights_bytes: int
) -> KvLayout:
    """A small model gets no larger a budget than its sequences could ever fill."""
    if not groups:
        return KvLayout((), settings.block_size, 0)
    wanted = settings.kv_cache_memory_bytes or default_kv_bytes(weights_bytes)
    layout = KvLayout(groups, settings.block_size, wanted)
    if layout.budget_bytes < (least := layout.peak_bytes(1, 1)):
        raise SetupError(
            f"The shortest sequence takes {least:,} bytes of this model's KV and state, but the "
            f"pool may use only {layout.budget_bytes:,}. Raise --kv-cache-memory-bytes."
        )
    context_bytes = sum(
        size * (_SLOTS_IN_A_CONTEXT if spec == Recurrent() else layout.blocks_for(context_length))
        for spec, size in groups
    )
    fillable = max(settings.max_num_seqs, _MIN_CACHED_CONTEXTS) * context_bytes
    smallest = min(size for _, size in groups)
    budget = min(layout.budget_bytes // smallest * smallest, fillable, _MAX_BLOCKS * smallest)
    return replace(layout, budget_bytes=max(budget, least))


class Pages:
    """Zeros, on huge pages where the system offers them."""

    def __init__(self, num_bytes: int) -> None:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        try:
            self._map = mmap.mmap(-1, num_bytes + _HUGE_PAGE, flags)
        except (OSError, OverflowError) as error:
            raise SetupError(
                f"The system refused {num_bytes:,} bytes of memory. Lower "
                "--kv-cache-memory-bytes, or choose a smaller model."
            ) from error
        memory = np.frombuffer(self._map, np.uint8)
        self._start = -memory.ctypes.data % _HUGE_PAGE
        self.bytes: NDArray[np.uint8] = memory[self._start : self._start + num_bytes]
        self._use_huge_pages(True)

    def discard(self, offset: int, num_bytes: int) -> None:
        """Gives these bytes' pages back to the system, but for one that holds others' too."""
        end = offset + num_bytes
        first, last = offset - offset % mmap.PAGESIZE, end + -end % mmap.PAGESIZE
        # What is left of a shared page is zeroed, so that the last to leave it sees that it can go.
        if self.bytes[first:offset].any():
            first += mmap.PAGESIZE
            self.bytes[offset : min(first, end)] = 0
        if self.bytes[end:last].any():
            last -= mmap.PAGESIZE
            self.bytes[max(last, offset) : end] = 0
        if first < last:
            # Or the system would fill the hole again, to make a huge page of it.
            self._use_huge_pages(False)
            self._map.madvise(mmap.MADV_DONTNEED, self._start + first, last - first)

    def clear(self) -> None:
        self._map.madvise(mmap.MADV_DONTNEED)
        self._use_huge_pages(True)

    def _use_huge_pages(self, are_wanted: bool) -> None:
        with contextlib.suppress(OSError):
            self._map.madvise(mmap.MADV_NOHUGEPAGE)
            if are_wanted:  # A last one that is only partly ours would take more than was asked.
                whole = len(self.bytes) // _HUGE_PAGE * _HUGE_PAGE
                self._map.madvise(mmap.MADV_HUGEPAGE, self._start, whole)


def reserve(num_bytes: int) -> NDArray[np.uint8]:
    return Pages(num_bytes).bytes
