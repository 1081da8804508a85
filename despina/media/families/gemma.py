"""Gemma 3 sees a picture as one square, and Gemma 4 in its proportions, in a budget of tokens."""

import math

from despina.formats.vision import (
    GEMMA4_MAX_TOKENS,
    Gemma3Format,
    Gemma4Format,
    Grid,
    VideoSampling,
)
from despina.media.layout import Part, Slots
from despina.media.processor import PatchProcessor, Processor, Reel, Shown, check_square
from despina.media.sizes import MAX_TILE_PIXELS, Box, Size, View, asked_size, boxes, fit_area
from despina.media.videos import Clip
from despina.protocol.messages import SizeOptions

#: The smallest budget that Gemma 4 was trained with.
_LOW_DETAIL_TOKENS = 70


class Gemma3Processor(Processor[Gemma3Format]):
    def show(self, size: Size, options: SizeOptions) -> Shown:
        form, tile = self.form, Size(self.form.tile_size, self.form.tile_size)
        if options.has_edges or options.min_pixels or options.max_pixels:
            most = min(options.max_pixels or MAX_TILE_PIXELS, MAX_TILE_PIXELS)
            size = fit_area(asked_size(size, options), 1, min(options.min_pixels or 0, most), most)
        grid = self.grid_of_tile(tile)
        picture = self.parts_of(grid.rows, grid.columns)
        views: list[View] = [(size, tile)]
        asked = options.do_image_splitting
        if not (crops := (form.do_pan_and_scan if asked is None else asked) and self._crops(size)):
            return Shown(views, picture, grid)
        parts: list[Part] = ["Here is the original image ", *picture]
        parts.append(" and here are some crops to help you see better")
        for crop in crops:
            views.append((size, crop, tile))
            parts += [" ", *picture]
        return Shown(views, parts, None)

    def parts_of(self, rows: int, columns: int) -> list[Part]:
        slots = Slots(self.form.image_token_id, rows * columns, is_joint=True)
        return ["\n\n", self.form.start_token_id, slots, self.form.end_token_id, "\n\n"]

    def grid_of_tile(self, size: Size) -> Grid:
        check_square(size, self.form.tile_size)
        return Grid(1, self.form.tokens_per_side, self.form.tokens_per_side)

    def _crops(self, size: Size) -> list[Box]:
        """Pan and scan: a long picture is also shown in nearly square parts."""
        form, longer, shorter = self.form, max(size), min(size)
        count = min(longer // form.pan_and_scan_min_crop_size, int(longer / shorter + 0.5))
        length = math.ceil(longer / min(max(2, count), form.pan_and_scan_max_num_crops))
        is_long = longer / shorter >= form.pan_and_scan_min_ratio_to_activate
        if not is_long or min(length, shorter) < form.pan_and_scan_min_crop_size:
            return []
        return boxes(size, Size(length, shorter) if size.width == longer else Size(shorter, length))


class Gemma4Processor(PatchProcessor[Gemma4Format]):
    def scale(self, size: Size, options: SizeOptions) -> Size:
        return self._in_budget(size, options, self.form.max_soft_tokens)

    def parts_of(self, rows: int, columns: int) -> list[Part]:
        return self._fenced(self.form.image_token_id, rows * columns)

    def show_video(self, clip: Clip, options: SizeOptions) -> Reel:
        form = self.form
        # Unless a rate is asked for, it takes as many frames as it may.
        count = clip.count_frames(VideoSampling(fps=1000, max_frames=form.video_frames), options)
        frames = [step * len(clip.times) // count for step in range(count)]
        scaled = self._in_budget(clip.size, options, form.video_soft_tokens)
        picture = self._fenced(form.video_token_id, self.grid(scaled).num_tokens)
        parts: list[Part] = []
        for frame in frames:
            parts += [f"{' ' * bool(parts)}{clip.clock(frame)} ", *picture]
        return Reel(frames, [(scaled,)], parts)

    def _fenced(self, token_id: int, length: int) -> list[Part]:
        slots = Slots(token_id, length, is_joint=self.form.is_bidirectional)
        return [self.form.start_token_id, slots, self.form.end_token_id]

    def _in_budget(self, size: Size, options: SizeOptions, budget: int) -> Size:
        unit = self.form.token_size
        if options.has_edges:
            size = asked_size(size, options).rounded(unit, least=unit)
            budget = size.pixels // unit**2
        budget = max(budget, math.ceil((options.min_pixels or 0) / unit**2))
        most = _LOW_DETAIL_TOKENS if options.do_image_splitting is False else GEMMA4_MAX_TOKENS
        budget = max(1, min(budget, most, (options.max_pixels or MAX_TILE_PIXELS) // unit**2))
        factor = math.sqrt(budget * unit**2 / size.pixels)
        columns, rows = (math.floor(factor * edge / unit) for edge in size)
        if not (columns and rows):
            length = min(max(size) // min(size), budget)
            columns, rows = (length, 1) if size.width > size.height else (1, length)
        return Size(columns * unit, rows * unit)
