import mmap
import random

import numpy as np
import pytest

from despina.runners.memory import Pages, reserve
from tests.support.in_process import resident_bytes


@pytest.mark.parametrize("block_bytes", [640, 4352, 8192])
def test_discarded_blocks_give_back_their_pages_and_harm_no_neighbour(block_bytes):
    pages = Pages(64 * block_bytes)
    blocks = pages.bytes.reshape(64, -1)
    blocks[:] = 7
    order = random.Random(0).sample(range(64), 64)
    for count, block in enumerate(order, start=1):
        pages.discard(block * block_bytes, block_bytes)
        assert np.all(blocks[order[count:]] == 7)
    assert resident_bytes(pages.bytes) == 0


def test_memory_under_a_huge_page_takes_only_what_is_touched_wherever_it_lies():
    arrays = [reserve(2**20 + 4096 * count) for count in range(16)]
    for array in arrays:
        array[0] = 1
    assert {resident_bytes(array) for array in arrays} == {mmap.PAGESIZE}
