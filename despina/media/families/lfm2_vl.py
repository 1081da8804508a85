"""LFM2-VL: a small picture at its own size, and a large one as square tiles and a thumbnail."""

from itertools import product

from despina.formats.vision import Lfm2Format
from despina.media.layout import Part, Slots
from despina.media.processor import PatchProcessor, Shown
from despina.media.sizes import Size, View, area_bounds, asked_size, boxes, fit_area
from despina.protocol.messages import SizeOptions

_START, _END = "<|image_start|>", "<|image_end|>"


class Lfm2Processor(PatchProcessor[Lfm2Format]):
    def scale(self, size: Size, options: SizeOptions) -> Size:
        form, unit = self.form, self.form.token_size
        least, most = form.min_image_tokens * unit**2, form.max_image_tokens * unit**2
        most = min(most, options.max_pixels or most)
        bounds = area_bounds(options.model_copy(update={"max_pixels": None}), least, most)
        return fit_area(asked_size(size, options), unit, *bounds, shortest=unit)

    def show(self, size: Size, options: SizeOptions) -> Shown:
        form, whole = self.form, super().show(size, options)
        if not (shape := self._tiling(asked_size(size, options), options)):
            return whole
        tile = Size(form.tile_size, form.tile_size)
        canvas = Size(shape.width * tile.width, shape.height * tile.height)
        views: list[View] = [(canvas, box) for box in boxes(canvas, tile)]
        slots = Slots(form.image_token_id, self.grid(tile).num_tokens)
        parts: list[Part] = [_START]
        for row, column in product(range(shape.height), range(shape.width)):
            parts += [f"<|img_row_{row + 1}_col_{column + 1}|>", slots]
        if form.use_thumbnail:
            views += whole.views
            parts += ["<|img_thumbnail|>", *whole.parts[1:-1]]
        return Shown(views, [*parts, _END], None)

    def parts_of(self, rows: int, columns: int) -> list[Part]:
        return [_START, Slots(self.form.image_token_id, rows * columns), _END]

    def _tiling(self, size: Size, options: SizeOptions) -> Size | None:
        """In tiles, the grid whose proportions are nearest. None if the picture stays whole."""
        form, unit, asked = self.form, self.form.token_size, options.do_image_splitting
        most = form.max_tiles
        if options.max_pixels:
            most = min(most, options.max_pixels // form.tile_size**2)
        shapes = [
            Size(*edges)
            for edges in product(range(1, most + 1), repeat=2)
            if form.min_tiles <= Size(*edges).pixels <= most
        ]
        limit = form.max_image_tokens * unit**2 * form.max_pixels_tolerance
        is_large = size.rounded(unit, least=unit // 2).pixels > limit
        if not (shapes and is_large and (form.do_image_splitting if asked is None else asked)):
            return None

        def distance(shape: Size) -> tuple[float, int]:
            """Among equals, the most tiles that the picture fills by half, or else the fewest."""
            is_filled = size.pixels > form.tile_size**2 * shape.pixels / 2
            misfit = abs(size.width / size.height - shape.width / shape.height)
            return misfit, -shape.pixels if is_filled else shape.pixels

        best = min(shapes, key=distance)
        return best if best.pixels > 1 else None
