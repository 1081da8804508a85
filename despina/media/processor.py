"""What the processors of all families that see have in common.

A family says how one frame is cut into tiles, and which tokens stand for them. Without size
options, the pixels are exactly those of Transformers' image processor with Pillow.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import count, islice
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from PIL import Image

from despina.errors import invalid
from despina.formats.vision import PIXELS, Grid, PatchFormat, PictureFormat, VideoSampling
from despina.media.layout import Layout, Part, decoded_apart
from despina.media.pictures import is_animation, read_frames
from despina.media.sizes import MAX_TILE_PIXELS, Box, Size, View
from despina.media.videos import Clip, measure_video, read_video_frames
from despina.protocol.messages import SizeOptions
from despina.protocol.tensors import Tensors

_Format = TypeVar("_Format", bound=PictureFormat)
_Patches = TypeVar("_Patches", bound=PatchFormat)


class Shown(NamedTuple):
    """One frame, as a model sees it."""

    views: Sequence[View]
    parts: Sequence[Part]
    #: None where `parts_of` could not give these parts.
    grid: Grid | None


class Reel(NamedTuple):
    """A video, as a model sees it."""

    #: The numbers of the frames. One may be repeated.
    frames: Sequence[int]
    views: Sequence[View]
    parts: Sequence[Part]
    frames_per_tile: int = 1


class Processor(ABC, Generic[_Format]):
    #: In `image_embeds`, the tokens of each entry of the first axis.
    tokens_per_entry = 1

    def __init__(self, form: _Format) -> None:
        self.form = form

    @abstractmethod
    def show(self, size: Size, options: SizeOptions) -> Shown: ...

    @abstractmethod
    def parts_of(self, rows: int, columns: int) -> list[Part]:
        """For one frame with this grid."""

    @abstractmethod
    def grid_of_tile(self, size: Size) -> Grid:
        """For a tile that a caller has cut. Refuses one that the tower cannot take."""

    def num_entries(self, grid: Grid) -> int:
        """What `image_embeds` must have for this grid. 0 if no picture has it."""
        return grid.num_tokens

    def between_frames(self) -> list[Part]:
        return []

    def for_frames(self, options: SizeOptions) -> SizeOptions:
        """Full detail in every frame would soon fill the context."""
        if options.has_edges or options.min_pixels or options.max_pixels:
            return options
        return options.over(SizeOptions(do_image_splitting=False))

    def show_video(self, clip: Clip, options: SizeOptions) -> Reel:
        """A model that knows no videos gets a row of pictures."""
        number = clip.count_frames(VideoSampling(), options)
        frames = [int((step + 0.5) * len(clip.times) / number) for step in range(number)]
        shown = self.show(clip.size, self.for_frames(options))
        return Reel(frames, shown.views, self._in_a_row(shown.parts, number))

    def lay_out(self, data: bytes, options: SizeOptions, is_video: bool = False) -> Layout:
        """Decodes the file, so a damaged one is refused here."""
        [layout] = decoded_apart(self._of_video if is_video else self._of_picture, data, options)
        return layout

    def lay_out_embeds(self, grid: Grid, digest: bytes) -> Layout:
        parts = self._in_a_row(self.parts_of(grid.rows, grid.columns), grid.frames)
        return Layout(parts, _digest(digest, grid), grid=grid)

    def _of_picture(self, data: bytes, options: SizeOptions) -> Iterator[Layout]:
        # Named by its pixels, so that it is known again in another file.
        pixels, sizes = hashlib.sha256(), []
        for frame in read_frames(data, options):
            pixels.update(frame.tobytes())
            sizes.append(Size(*frame.size))
        shown = self.show(sizes[0], self.for_frames(options) if is_animation(data) else options)
        # A GIF's later frames may be larger.
        views = [(sizes[0], *view) for view in shown.views]
        yield Layout(
            self._in_a_row(shown.parts, len(sizes)),
            _digest(pixels.digest(), sizes, views),
            partial(self._cut, partial(read_frames, options=options), views, 1),
            shown.grid and shown.grid._replace(frames=len(sizes)),
        )

    def _of_video(self, data: bytes, options: SizeOptions) -> Iterator[Layout]:
        clip = measure_video(data)
        frames, views, parts, frames_per_tile = reel = self.show_video(clip, options)
        views = [(clip.size, *view) for view in views]
        feeds = partial(
            self._cut, partial(read_video_frames, numbers=frames), views, frames_per_tile
        )
        yield Layout(parts, _digest(hashlib.sha256(data).digest(), reel), feeds)

    def _in_a_row(self, parts: Sequence[Part], num_frames: int) -> list[Part]:
        return [*parts, *[*self.between_frames(), *parts] * (num_frames - 1)]

    def _cut(
        self,
        read: Callable[[bytes], Iterator[Image.Image]],
        views: Sequence[View],
        frames_per_tile: int,
        data: bytes,
        runs: Collection[int],
    ) -> Iterator[Tensors]:
        frames, numbers = read(data), count()
        while group := list(islice(frames, frames_per_tile)):
            made: list[dict[View, Image.Image]] = [{(): frame} for frame in group]
            for view in views:
                if next(numbers) in runs:
                    yield {
                        PIXELS: np.dstack([np.asarray(self._render(view, each)) for each in made])
                    }

    def _render(self, view: View, made: dict[View, Image.Image]) -> Image.Image:
        """`made` keeps every step's result, since a frame's views share their first steps."""
        if view not in made:
            before, step = self._render(view[:-1], made), view[-1]
            if isinstance(step, Box):
                made[view] = before.crop(step)
            elif step == before.size:
                made[view] = before
            else:
                made[view] = before.resize(step, Image.Resampling(self.form.resample))
        return made[view]


class PatchProcessor(Processor[_Patches]):
    """For a tower that takes a tile of any shape, in whole tokens."""

    @abstractmethod
    def scale(self, size: Size, options: SizeOptions) -> Size: ...

    def show(self, size: Size, options: SizeOptions) -> Shown:
        scaled = self.scale(size, options)
        grid = self.grid(scaled)
        return Shown([(scaled,)], self.parts_of(grid.rows, grid.columns), grid)

    def grid(self, size: Size) -> Grid:
        return Grid(1, size.height // self.form.token_size, size.width // self.form.token_size)

    def grid_of_tile(self, size: Size) -> Grid:
        unit = self.form.token_size
        most = self.form.max_joint_tokens * unit**2 or MAX_TILE_PIXELS
        if size != size.rounded(unit, unit) or size.pixels > most:
            raise invalid(
                f"tiles must have the shape [n, height, width, 3], with edges that are multiples "
                f"of {unit}, and at most {most:,} pixels in each."
            )
        return self.grid(size)


def check_square(size: Size, edge: int) -> None:
    if size != (edge, edge):
        raise invalid(f"tiles must have the shape [n, {edge}, {edge}, 3].")


def _digest(content: bytes, *terms: object) -> bytes:
    return hashlib.sha256(content + ascii(terms).encode()).digest()
