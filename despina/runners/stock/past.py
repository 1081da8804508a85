"""The paged pool behind a stock graph: each token's id, and its keys and values."""

import math
from collections.abc import Sequence

import numpy as np

from despina.kv_cache.spec import FullAttention, Group, KvLayout
from despina.protocol.step import Span
from despina.runners.memory import Pages
from despina.runners.stock.signature import Array, Past

_TOKEN_DTYPE = np.dtype(np.int32)

#: Names the contents of a batch's row: its blocks, its length and its padding.
_RowKey = tuple[tuple[int, ...], int, int]


def token_bytes(pasts: Sequence[Past], dtype: str | None = None) -> int:
    """The pool's bytes for one token. Without `dtype`, the KV is kept as the graph has it."""
    sizes = (p.num_heads * p.head_size * np.dtype(dtype or p.dtype).itemsize for p in pasts)
    return _TOKEN_DTYPE.itemsize + sum(sizes)


def past_group(pasts: Sequence[Past], block_size: int, dtype: str | None = None) -> Group:
    """A stock graph applies any window itself, so it is given every token."""
    return Group(FullAttention(), block_size * token_bytes(pasts, dtype))


def trial_pool(pasts: Sequence[Past], num_blocks: int, block_size: int) -> "PastPool":
    group = past_group(pasts, block_size)
    return PastPool(pasts, KvLayout((group,), block_size, num_blocks * group.block_bytes))


class PastPool:
    """Each past tensor is stored as [blocks, heads, block size, head size].

    Seen as rows of one head's values, a whole batch is then read or written by one index.
    """

    def __init__(self, pasts: Sequence[Past], layout: KvLayout, dtype: str | None = None) -> None:
        self.layout = layout
        num_blocks, block_size = layout.budget_bytes // layout.block_bytes, layout.block_size
        self._pasts = pasts
        self._block_size = block_size
        self._head_counts = {past.num_heads for past in pasts}
        self._pages: list[Pages] = []
        self._token_ids = self._untouched((num_blocks, block_size), _TOKEN_DTYPE.name)
        self._tensors = [
            self._untouched((num_blocks, p.num_heads, block_size, p.head_size), dtype or p.dtype)
            for p in pasts
        ]
        self._is_exact = all(dtype is None or np.can_cast(past.dtype, dtype) for past in pasts)
        # While a batch keeps its members, one run's present is the next one's past, as it stands.
        self._last_batch: list[_RowKey] = []
        self._last_present: Sequence[Array] = []

    def store_token_ids(self, span: Span) -> None:
        self._token_ids[self._locate(span, np.arange(span.start, end_of(span)))] = span.token_ids

    def from_the_start(self, span: Span) -> Span:
        """The same span with all of its sequence's earlier tokens in front."""
        token_ids = self._token_ids[self._locate(span, np.arange(end_of(span)))]
        return Span(token_ids.tolist(), 0, span.block_tables, span.num_outputs)

    def gather(self, spans: Sequence[Span], offsets: Array) -> dict[str, Array]:
        """The graph's past inputs. A span's past begins at its offset along the axis of tokens."""
        names = [past.input for past in self._pasts]
        if self._keys(spans, [span.start for span in spans], offsets) == self._last_batch:
            return dict(zip(names, self._last_present, strict=True))
        self.clear()
        # Padding repeats a neighbour: the mask hides it, but it must be finite.
        columns = np.arange(max(span.start for span in spans))
        positions = [
            (columns - offset).clip(0, span.start - 1)
            for span, offset in zip(spans, offsets, strict=True)
        ]
        index = self._index(spans, positions)
        return {
            past.input: _rows(tensor).take(index[past.num_heads], 0).astype(past.dtype, copy=False)
            for past, tensor in zip(self._pasts, self._tensors, strict=True)
        }

    def store(self, spans: Sequence[Span], offsets: Array, present: Sequence[Array]) -> None:
        """Keeps the new tokens' part of the graph's outputs."""
        positions = np.array([np.arange(span.start, end_of(span)) for span in spans])
        index = self._index(spans, list(positions))
        batch, columns = np.arange(len(spans))[:, None], positions + offsets[:, None]
        for past, tensor, values in zip(self._pasts, self._tensors, present, strict=True):
            _rows(tensor)[index[past.num_heads]] = values[batch, :, columns].swapaxes(1, 2)
        if self._is_exact:
            self._last_batch = self._keys(spans, [end_of(span) for span in spans], offsets)
            self._last_present = present

    def copy_block(self, group: int, source: int, target: int) -> None:
        self.clear()
        for tensor in (self._token_ids, *self._tensors):
            tensor[target] = tensor[source]

    def touch_block(self, group: int, block: int) -> None:
        """Not worth it here, where each step copies its whole past."""

    def discard_block(self, group: int, block: int) -> None:
        self.clear()
        for pages, tensor in zip(self._pages, (self._token_ids, *self._tensors), strict=True):
            pages.discard(block * tensor[block].nbytes, tensor[block].nbytes)

    def clear(self) -> None:
        self._last_batch, self._last_present = [], []

    def _untouched(self, shape: tuple[int, ...], dtype: str) -> Array:
        self._pages.append(pages := Pages(math.prod(shape) * np.dtype(dtype).itemsize))
        return pages.bytes.view(dtype).reshape(shape)

    def _keys(self, spans: Sequence[Span], lengths: list[int], offsets: Array) -> list[_RowKey]:
        return [
            (
                tuple(span.block_tables[0][: math.ceil(length / self._block_size)]),
                length,
                int(offset),
            )
            for span, length, offset in zip(spans, lengths, offsets, strict=True)
        ]

    def _locate(self, span: Span, positions: Array) -> tuple[Array, Array]:
        """Each position's block, and its slot in that block."""
        blocks = np.asarray(span.block_tables[0])[positions // self._block_size]
        return blocks, positions % self._block_size

    def _index(self, spans: Sequence[Span], positions: list[Array]) -> dict[int, Array]:
        """For each number of heads, the pool's rows as [batch, heads, positions]."""
        places = np.array([self._locate(*row) for row in zip(spans, positions, strict=True)])
        blocks, slots = places[:, 0, None], places[:, 1, None]
        return {
            heads: (blocks * heads + np.arange(heads)[:, None]) * self._block_size + slots
            for heads in self._head_counts
        }


def end_of(span: Span) -> int:
    return span.start + len(span.token_ids)


def _rows(tensor: Array) -> Array:
    return tensor.reshape(-1, tensor.shape[-1])
