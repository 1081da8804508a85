"""Finds the zeros that an interrupted download leaves in a file of full length.

Real weights have zeros too: biases, unused rows of a vocabulary, padding, even whole matrices. But
those follow the tensors' shapes, and a hole begins and ends wherever the download did.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from despina.errors import quoted
from despina.sources.files import damaged

#: Only a run of zeros that fills a page is looked at.
_PAGE = 4096
_CHUNK = 2**22
#: Downloaders that fetch a file's pieces side by side cut it at multiples of this.
_PIECE = 2**20
#: So many bytes beside a run may be zero by chance.
_SLACK = 32
#: Of the bytes of ordinary weights, at least this share is not zero. In float32 that was made from
#: bfloat16, half are zero.
_DENSE = 0.4


class TensorExtent(NamedTuple):
    """Where a tensor is in its file."""

    start: int
    stop: int
    name: str
    shape: Sequence[int]

    @property
    def is_matrix(self) -> bool:
        return sum(length > 1 for length in self.shape) > 1 and self.stop - self.start >= _PAGE

    @property
    def row_bytes(self) -> int:
        """Last axes that are too short to judge by, such as a convolution's taps, are joined."""
        axes = reversed(range(1, len(self.shape)))
        sizes = [(self.stop - self.start) // math.prod(self.shape[:axis]) for axis in axes]
        return next((size for size in sizes if size >= 2 * _SLACK), sizes[-1])


def refuse_holes(
    path: Path, spans: Iterable[TensorExtent], contents: BinaryIO | None = None
) -> None:
    """Reads the whole file, or `contents` if the spans are in that part of it."""
    spans = sorted(span for span in spans if span.stop > span.start)
    stops = [span.stop for span in spans]
    with contents or path.open("rb") as file:
        for start, stop in _runs_of_zeros(file):
            touched = spans[bisect_right(stops, start + _SLACK) :]
            touched = [span for span in touched if span.start < stop - _SLACK]
            if touched and _is_hole(file, start, stop, touched, spans):
                raise damaged(
                    path,
                    f"{stop - start:,} bytes from {quoted(touched[0].name)} on are zeros, as an "
                    "interrupted download leaves them",
                )


def _is_hole(
    file: BinaryIO, start: int, stop: int, touched: list[TensorExtent], spans: list[TensorExtent]
) -> bool:
    first, last = touched[0], touched[-1]
    starts_inside, stops_inside = start > first.start, stop < last.stop
    # Where the rows happen to lie on the hole's edges, its reach gives it away.
    whole = sum(span.is_matrix for span in touched[starts_inside : len(touched) - stops_inside])
    is_to_the_end = stop >= spans[-1].stop
    if whole and is_to_the_end and (whole > 1 or len(touched) == len(spans)):
        return True
    is_pieces = all(abs(edge - round(edge / _PIECE) * _PIECE) < _SLACK for edge in (start, stop))
    if is_pieces and starts_inside and stops_inside:
        return True
    anywhere = whole > 0 and starts_inside and (stops_inside or is_to_the_end)
    return (starts_inside and _cuts(file, first, start, -1, anywhere)) or (
        stops_inside and _cuts(file, last, stop, 1, anywhere)
    )


def _cuts(file: BinaryIO, tensor: TensorExtent, edge: int, outwards: int, anywhere: bool) -> bool:
    """Whether zeros take part of a row of ordinary weights, or `anywhere` begin among such rows."""
    if not tensor.is_matrix:
        return False
    row = tensor.row_bytes
    zeroed = (edge - tensor.start) * outwards % row
    if not tensor.start <= edge + outwards * row <= tensor.stop:
        return False
    # The rest of the row, and then the next row's part of the columns that are zero in this one.
    file.seek(min(edge, edge + outwards * row))
    beside = np.frombuffer(file.read(row), np.uint8)[::outwards]
    parts = np.split(beside, [row - zeroed])
    is_dense = all(np.count_nonzero(part) >= _DENSE * len(part) for part in parts)
    return is_dense and (anywhere or zeroed >= _SLACK)


def _runs_of_zeros(file: BinaryIO) -> Iterator[tuple[int, int]]:
    is_zero = []
    while chunk := file.read(_CHUNK):
        pages = np.frombuffer(chunk, np.uint64, len(chunk) // _PAGE * _PAGE // 8)
        is_zero.append(np.bitwise_or.reduce(pages.reshape(-1, _PAGE // 8), axis=1) == 0)
    edges = np.flatnonzero(np.diff(np.concatenate([[False], *is_zero, [False]]))) * _PAGE
    for start, stop in edges.reshape(-1, 2).tolist():
        file.seek(max(0, start - _PAGE))
        before = file.read(min(start, _PAGE))
        file.seek(stop)
        after = file.read(_PAGE)
        yield (
            start - len(before) + len(before.rstrip(b"\0")),
            stop + len(after) - len(after.lstrip(b"\0")),
        )
