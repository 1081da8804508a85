"""Idefics3 and SmolVLM: a grid of square tiles for the details, and then the whole in one."""

import math
from datetime import timedelta

import numpy as np

from despina.formats.vision import Grid, Idefics3Format
from despina.media.layout import Part, Slots
from despina.media.processor import Processor, Reel, Shown, check_square
from despina.media.sizes import Size, View, asked_size, boxes
from despina.media.videos import Clip
from despina.protocol.limits import MAX_IMAGE_EDGE
from despina.protocol.messages import SizeOptions

_FENCE = "<fake_token_around_image>"
_BELOW_TWENTY = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"


class Idefics3Processor(Processor[Idefics3Format]):
    def __init__(self, form: Idefics3Format) -> None:
        super().__init__(form)
        self.tokens_per_entry = form.tokens_per_tile
        self._tile = Size(form.tile_size, form.tile_size)

    def show(self, size: Size, options: SizeOptions) -> Shown:
        scaled = self._scaled(size, options)
        canvas = self._canvas(scaled, options)
        views: list[View] = [(scaled, canvas, self._tile)]
        grid = Grid(1)
        if canvas != self._tile:
            views[:0] = [(scaled, canvas, box) for box in boxes(canvas, self._tile)]
            grid = Grid(1, canvas.height // self._tile.height, canvas.width // self._tile.width)
        return Shown(views, self.parts_of(grid.rows, grid.columns), grid)

    def parts_of(self, rows: int, columns: int) -> list[Part]:
        tile = Slots(self.form.image_token_id, self.form.tokens_per_tile)
        parts: list[Part] = []
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                parts += [f"{_FENCE}<row_{row}_col_{column}>", tile]
            parts.append("\n\n" if row == rows else "\n")
        return [*parts, f"{_FENCE}<global-img>", tile, _FENCE]

    def grid_of_tile(self, size: Size) -> Grid:
        check_square(size, self.form.tile_size)
        return Grid(1)

    def num_entries(self, grid: Grid) -> int:
        return grid.num_tiles

    def for_frames(self, options: SizeOptions) -> SizeOptions:
        return options.over(SizeOptions(size={"longest_edge": self.form.tile_size}))

    def show_video(self, clip: Clip, options: SizeOptions) -> Reel:
        if not (own := self.form.video_sampling):
            return super().show_video(clip, options)
        first, last = 0, len(clip.times) - 1
        if clip.duration - 2 > (options.max_frames or own.max_frames) * (options.fps or own.fps):
            # A long video loses a second at each end.
            rate = len(clip.times) / clip.duration
            first, last = int(rate), min(last, int(len(clip.times) - rate))
        steps = np.linspace(first, last, clip.count_frames(own, options), dtype=int)
        frames = np.unique(steps).tolist()
        views, picture, _ = self.show(clip.size, super().for_frames(options))
        parts: list[Part] = [
            f"You are provided the following series of {_in_words(len(frames))} frames from a "
            f"{timedelta(seconds=int(clip.duration))} [H:MM:SS] video.\n"
        ]
        for frame in frames:
            parts += [f"\nFrame from {clip.clock(frame)}:", *picture]
        return Reel(frames, views, [*parts, "\n\n"])

    def _scaled(self, size: Size, options: SizeOptions) -> Size:
        if options.width or options.height:
            size = asked_size(size, options)
        else:
            edge = options.size["longest_edge"] if options.size else self.form.longest_edge
            size = _with_longest_edge(size, edge)
        pixels = min(max(size.pixels, options.min_pixels or 0), options.max_pixels or math.inf)
        edge = min(math.ceil(max(size) * math.sqrt(pixels / size.pixels)), MAX_IMAGE_EDGE)
        return size if edge == max(size) else _with_longest_edge(size, edge)

    def _canvas(self, scaled: Size, options: SizeOptions) -> Size:
        form, asked = self.form, options.do_image_splitting
        splits = form.splits if asked is None else asked
        canvas = _in_whole_tiles(scaled, form.tile_size) if splits else self._tile
        # Rounding up to whole tiles must not take it past max_pixels.
        while max(canvas) > form.tile_size and canvas.pixels > (options.max_pixels or math.inf):
            smaller = _with_longest_edge(scaled, max(canvas) - form.tile_size)
            canvas = _in_whole_tiles(smaller, form.tile_size)
        return canvas if max(canvas) > form.tile_size else self._tile


def _with_longest_edge(size: Size, edge: int) -> Size:
    def even(length: float) -> int:
        return max(1, int(length) + int(length) % 2)

    ratio = size.width / size.height
    return Size(edge, even(edge / ratio)) if ratio >= 1 else Size(even(edge * ratio), edge)


def _in_whole_tiles(size: Size, tile_size: int) -> Size:
    """The longer edge is rounded up first, and the other follows it before it is rounded."""

    def round_up(length: float) -> int:
        return max(1, math.ceil(int(length) / tile_size)) * tile_size

    ratio, longer = size.width / size.height, round_up(max(size))
    if ratio >= 1:
        return Size(longer, round_up(longer / ratio))
    return Size(round_up(longer * ratio), longer)


def _in_words(number: int) -> str:
    if number < 20:
        return _BELOW_TWENTY.split()[number]
    if number < 100:
        tens, rest = divmod(number, 10)
        return _TENS.split()[tens - 2] + (f"-{_in_words(rest)}" if rest else "")
    hundreds, rest = divmod(number, 100)
    return f"{_in_words(hundreds)} hundred" + (f" and {_in_words(rest)}" if rest else "")
