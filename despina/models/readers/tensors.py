"""What a reader gives for each name, and views that rearrange one without rounding it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from despina.models.quantization.blocks import (
    BlockFormat,
    Blocks,
    Rows,
    as_floats,
    common_format,
    in_chunks,
    join,
)
from despina.protocol.step import Floats

Order = NDArray[np.intp]


class Tensor(Protocol):
    @property
    def path(self) -> Path: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def form(self) -> BlockFormat | None:
        """None unless its chunks are `Blocks`."""

    def chunks(self, rows: int) -> Iterable[Rows]:
        """Cut along the first axis. Floats are float32."""


@dataclass(frozen=True)
class Computed:
    """A tensor whose chunks a function makes."""

    path: Path
    shape: tuple[int, ...]
    form: BlockFormat | None
    chunks: Callable[[int], Iterable[Rows]]


@dataclass(frozen=True)
class _Transposed:
    stored: Tensor
    form = None

    @property
    def path(self) -> Path:
        return self.stored.path

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.stored.shape[:-2], *self.stored.shape[:-3:-1])

    def chunks(self, rows: int) -> Iterator[Rows]:
        return _by_matrix([self.stored], rows, lambda each: as_floats(each).swapaxes(-1, -2))


def read_whole(tensor: Tensor) -> Floats:
    [whole] = tensor.chunks(tensor.shape[0])
    return as_floats(whole)


def transposed(tensor: Tensor) -> Tensor:
    """Swaps the last two axes. Swapping them back gives the tensor itself, with its blocks."""
    if len(tensor.shape) < 2:
        return tensor
    return tensor.stored if isinstance(tensor, _Transposed) else _Transposed(tensor)


def reshaped(
    tensor: Tensor, shape: tuple[int, ...], change: Callable[[Floats], Floats] = np.asarray
) -> Tensor:
    """For a small tensor, since it is read whole."""

    def chunks(rows: int) -> list[Rows]:
        return in_chunks(change(read_whole(tensor)).reshape(shape), rows)

    return Computed(tensor.path, shape, None, chunks)


def picked_rows(parts: Sequence[Tensor], order: Order | None = None) -> Tensor:
    """Lays the parts' rows end to end, and picks from those. Of experts, each one's own rows."""
    axis = 1 if len(parts[0].shape) == 3 else 0
    other_axes = {(part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
    total = sum(part.shape[axis] for part in parts)
    order = np.arange(total) if order is None else order
    if len(other_axes) > 1 or order.max() >= total:
        raise ValueError("tensors that belong together differ in shape")
    [(before, after)], form = other_axes, common_format(part.form for part in parts)
    index = (slice(None), order) if axis else order

    def chunks(rows: int) -> Iterator[Rows]:
        return _by_matrix(parts, rows, lambda *each: join(each, form, axis)[index])

    return Computed(parts[0].path, (*before, len(order), *after), form, chunks)


def with_columns_for(tensor: Tensor, inputs: Order) -> Tensor:
    """Of a matrix whose columns are stored for these inputs, in that order."""
    if len(inputs) != tensor.shape[-1]:
        raise ValueError("a matrix has the wrong number of columns")
    form = tensor.form and replace(tensor.form, column_order=tuple(inputs.tolist()))

    def chunks(rows: int) -> Iterator[Rows]:
        for chunk in tensor.chunks(rows):
            if form and isinstance(chunk, Blocks):
                yield replace(chunk, form=form)
            else:
                yield as_floats(chunk)[..., np.argsort(inputs)]

    return Computed(tensor.path, tensor.shape, form, chunks)


def _by_matrix(parts: Sequence[Tensor], rows: int, change: Callable[..., Rows]) -> Iterator[Rows]:
    """A change needs a whole matrix, so only experts' matrices are read a few at a time."""
    is_stack = len(parts[0].shape) == 3
    readers = [part.chunks(rows if is_stack else part.shape[0]) for part in parts]
    for chunks in zip(*readers, strict=True):
        yield from in_chunks(change(*chunks), rows)
