"""The arithmetic of scaling and cutting that several families share."""

import math
from typing import NamedTuple

from despina.protocol.limits import MAX_IMAGE_EDGE
from despina.protocol.messages import SizeOptions

#: What `"detail": "low"` leaves of a picture, as in OpenAI's API.
LOW_DETAIL_PIXELS = 512 * 512
MAX_TILE_PIXELS = MAX_IMAGE_EDGE**2


class Size(NamedTuple):
    width: int
    height: int

    @property
    def pixels(self) -> int:
        return self.width * self.height

    def rounded(self, unit: int, least: int = 0) -> "Size":
        return Size(*(max(least, round(edge / unit) * unit) for edge in self))


class Box(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


#: How a tile is made from a frame: each step scales it to a size, or cuts out a box.
View = tuple[Size | Box, ...]


def boxes(whole: Size, tile: Size) -> list[Box]:
    """Row by row. Those at the far edges may be smaller."""
    return [
        Box(left, top, min(left + tile.width, whole.width), min(top + tile.height, whole.height))
        for top in range(0, whole.height, tile.height)
        for left in range(0, whole.width, tile.width)
    ]


def asked_size(size: Size, options: SizeOptions) -> Size:
    """With the edges that the options give, if they give any."""
    width, height = options.width, options.height
    if options.size:
        edge = options.size["longest_edge"]
        width, height = (edge, None) if size.width >= size.height else (None, edge)
    if not (width or height):
        return size
    return Size(
        width or math.ceil(size.width * (height or 0) / size.height),
        height or math.ceil(size.height * (width or 0) / size.width),
    )


def area_bounds(options: SizeOptions, least: int, most: int, frames: int = 1) -> tuple[int, int]:
    """A model's own bounds on the pixels of so many frames, as the options change them."""
    if options.has_edges or options.min_pixels:
        least = (options.min_pixels or 0) * frames
        most = max(least, most)
    if options.max_pixels:
        most = options.max_pixels * frames
    is_low = options.do_image_splitting is False
    most = min(most, (LOW_DETAIL_PIXELS if is_low else MAX_TILE_PIXELS) * frames)
    return min(least, most), most


def fit_area(size: Size, unit: int, least: float, most: float, shortest: int = 0) -> Size:
    """The nearest size in whole units, scaled if its area is out of bounds: Qwen's rule."""
    fitted = size.rounded(unit, shortest)
    if fitted.pixels > most:
        excess = math.sqrt(size.pixels / most)
        fitted = Size(*(math.floor(edge / excess / unit) * unit for edge in size))
    elif fitted.pixels < least:
        lack = math.sqrt(least / size.pixels)
        fitted = Size(*(math.ceil(edge * lack / unit) * unit for edge in size))
    return Size(*(max(unit, edge) for edge in fitted))
