"""Cuts a frame into an Idefics3 model's tiles: a grid of details, and then the whole in one.

Without size options, the pixels are exactly those of Transformers' image processor.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from despina.errors import invalid
from despina.formats.vision import Grid, VisionFormat
from despina.isolation import Limits, OverLimit, isolated
from despina.protocol.limits import MAX_IMAGE_EDGE
from despina.protocol.messages import SizeOptions
from despina.media.pictures import is_animation, read_frames

#: [size, size, 3]
Tile = NDArray[np.uint8]

_T = TypeVar("_T")
_LIMITS = Limits(cpu_seconds=60, memory_bytes=4 * 2**30)


class _Size(NamedTuple):
    width: int
    height: int

    def with_longest_edge(self, edge: int) -> "_Size":
        ratio = self.width / self.height
        if self.width >= self.height:
            return _Size(edge, _even(edge / ratio))
        return _Size(_even(edge * ratio), edge)

    def in_whole_tiles(self, tile_size: int) -> "_Size":
        """The longer edge is rounded up first, and the other follows it before it is rounded."""

        def round_up(length: float) -> int:
            return max(1, math.ceil(int(length) / tile_size)) * tile_size

        ratio, longer = self.width / self.height, round_up(max(self))
        if self.width >= self.height:
            return _Size(longer, round_up(longer / ratio))
        return _Size(round_up(longer * ratio), longer)

    @property
    def pixels(self) -> int:
        return self.width * self.height


class Tiling:
    """One picture's tiles. Making it decodes the picture, so a damaged one is refused here."""

    def __init__(self, data: bytes, options: SizeOptions, form: VisionFormat) -> None:
        self._data, self._options, self._form = data, options, form
        [(is_animated, sizes)] = _in_isolation(self._measure)
        # A grid for every frame would soon fill the context.
        usual_edge = form.tile_size if is_animated else form.longest_edge
        self._scaled = _scaled_size(sizes[0], options, usual_edge)
        self._canvas = _canvas_size(self._scaled, options, form)
        columns, rows = (edge // form.tile_size for edge in self._canvas)
        self.grid = Grid(len(sizes), rows, columns) if rows * columns > 1 else Grid(len(sizes))

    def tiles(self) -> Iterator[Tile]:
        """Decodes it again: a waiting request then holds its file, and not its far larger tiles."""
        return _in_isolation(self._cut)

    def _measure(self) -> Iterator[tuple[bool, list[_Size]]]:
        frames = read_frames(self._data, self._options)
        yield is_animation(self._data), [_Size(*frame.size) for frame in frames]

    def _cut(self) -> Iterator[Tile]:
        size, resample = self._form.tile_size, Image.Resampling(self._form.resample)
        for frame in read_frames(self._data, self._options):
            canvas = frame.resize(self._scaled, resample).resize(self._canvas, resample)
            for top in range(0, self.grid.rows * size, size):
                for left in range(0, self.grid.columns * size, size):
                    yield np.asarray(canvas.crop((left, top, left + size, top + size)))
            yield np.asarray(canvas.resize((size, size), resample))


def _in_isolation(task: Callable[[], Iterator[_T]]) -> Iterator[_T]:
    try:
        yield from isolated(_LIMITS, task)
    except OverLimit:
        raise invalid(
            f"An image is damaged, or takes more than {_LIMITS.cpu_seconds} seconds or "
            f"{_LIMITS.memory_bytes // 2**30} GiB to decode. Save it again, or scale it down."
        ) from None


def _scaled_size(size: _Size, options: SizeOptions, usual_edge: int) -> _Size:
    if options.width or options.height:
        size = _Size(
            options.width or math.ceil(size.width * (options.height or 0) / size.height),
            options.height or math.ceil(size.height * (options.width or 0) / size.width),
        )
    else:
        size = size.with_longest_edge(options.size["longest_edge"] if options.size else usual_edge)
    pixels = min(max(size.pixels, options.min_pixels or 0), options.max_pixels or math.inf)
    edge = min(math.ceil(max(size) * math.sqrt(pixels / size.pixels)), MAX_IMAGE_EDGE)
    return size if edge == max(size) else size.with_longest_edge(edge)


def _canvas_size(scaled: _Size, options: SizeOptions, form: VisionFormat) -> _Size:
    splits = form.splits if options.do_image_splitting is None else options.do_image_splitting
    canvas = scaled.in_whole_tiles(form.tile_size) if splits else None
    # Rounding up to whole tiles must not take it past max_pixels.
    while canvas and max(canvas) > form.tile_size:
        if canvas.pixels <= (options.max_pixels or math.inf):
            return canvas
        canvas = scaled.with_longest_edge(max(canvas) - form.tile_size)
        canvas = canvas.in_whole_tiles(form.tile_size)
    return _Size(form.tile_size, form.tile_size)


def _even(length: float) -> int:
    return max(1, int(length) + int(length) % 2)
