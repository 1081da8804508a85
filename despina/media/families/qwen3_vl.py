"""Qwen3-VL and Qwen3.5: a picture at its own size, whose tokens have rows and columns."""

import numpy as np

from despina.formats.vision import QwenFormat
from despina.media.layout import Part, Slots
from despina.media.processor import PatchProcessor, Reel
from despina.media.sizes import Size, area_bounds, asked_size, fit_area
from despina.media.videos import Clip
from despina.protocol.messages import SizeOptions


class QwenProcessor(PatchProcessor[QwenFormat]):
    def scale(self, size: Size, options: SizeOptions) -> Size:
        bounds = area_bounds(options, self.form.min_pixels, self.form.max_pixels)
        return fit_area(asked_size(size, options), self.form.token_size, *bounds)

    def parts_of(self, rows: int, columns: int) -> list[Part]:
        """The chat template writes the tokens that open and close it."""
        return [Slots(self.form.image_token_id, rows * columns, rope_columns=columns)]

    def between_frames(self) -> list[Part]:
        return [self.form.end_token_id, self.form.start_token_id]

    def show_video(self, clip: Clip, options: SizeOptions) -> Reel:
        form, together = self.form, self.form.frames_per_tile
        count = clip.count_frames(form.video, options, rounding=int)
        frames = np.linspace(0, len(clip.times) - 1, count).round().astype(int).tolist()
        frames += frames[-1:] * (-count % together)
        least, most = area_bounds(
            options, form.video.min_pixels, form.video.max_pixels, len(frames)
        )
        size = asked_size(clip.size, options)
        if (lack := form.token_size / min(size)) > 1:
            size = Size(int(size.width * lack), int(size.height * lack))
        scaled = fit_area(size, form.token_size, least / len(frames), most / len(frames))
        grid = self.grid(scaled)
        slots = Slots(form.video_token_id, grid.num_tokens, rope_columns=grid.columns)
        parts: list[Part] = []
        for first, last in zip(frames[::together], frames[together - 1 :: together], strict=True):
            seconds = (clip.times[first] + clip.times[last]) / 2
            parts += [f"<{seconds:.1f} seconds>", form.start_token_id, slots, form.end_token_id]
        return Reel(frames, [(scaled,)], parts, together)
