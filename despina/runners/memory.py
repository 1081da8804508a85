"""How large a KV pool is, and memory that costs nothing until it is touched."""

import contextlib
import math
import mmap

import numpy as np
from numpy.typing import NDArray

from despina.errors import SetupError
from despina.machine import default_kv_bytes
from despina.settings import DecoderSettings

MAX_BLOCKS = 2**20
_HUGE_PAGE = 2 * 2**20
_MAP_NORESERVE = 0x4000
_MIN_CACHED_CONTEXTS = 64


def count_blocks(settings: DecoderSettings, block_bytes: int, context_length: int) -> int:
    """Blocks in the pool. A small model gets no more than its sequences could ever fill."""
    budget = settings.kv_cache_memory_bytes or default_kv_bytes()
    if budget < block_bytes:
        raise SetupError(
            f"One KV block of this model takes {block_bytes:,} bytes, but the pool may use only "
            f"{budget:,}. Raise --kv-cache-memory-bytes."
        )
    contexts = max(settings.max_num_seqs, _MIN_CACHED_CONTEXTS)
    fillable = contexts * math.ceil(context_length / settings.block_size)
    return min(budget // max(block_bytes, 1), fillable, MAX_BLOCKS)


def reserve(num_bytes: int) -> NDArray[np.uint8]:
    """Zeros, on huge pages where the system offers them."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    try:
        pages = mmap.mmap(-1, num_bytes + _HUGE_PAGE, flags)
    except (OSError, OverflowError) as error:
        raise SetupError(
            f"The system refused {num_bytes:,} bytes of memory. Lower --kv-cache-memory-bytes, "
            "or choose a smaller model."
        ) from error
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(pages, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE
    return memory[start : start + num_bytes]
