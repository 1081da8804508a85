"""Mistral's Pixtral: a picture at its own size, with a token that ends each of its rows."""

import math

from despina.formats.vision import PixtralFormat
from despina.media.layout import Part, Slots
from despina.media.processor import PatchProcessor
from despina.media.sizes import MAX_TILE_PIXELS, Size, area_bounds, asked_size, fit_area
from despina.protocol.limits import MAX_IMAGE_EDGE
from despina.protocol.messages import SizeOptions


class PixtralProcessor(PatchProcessor[PixtralFormat]):
    def scale(self, size: Size, options: SizeOptions) -> Size:
        unit, edge = self.form.token_size, self.form.longest_edge
        if options.size:  # Here it only ever makes a picture smaller.
            edge = options.size["longest_edge"]
        elif options.has_edges:
            size, edge = asked_size(size, options), MAX_IMAGE_EDGE
        excess = max(1, max(size) / edge)
        scaled = Size(*(max(1, math.ceil(int(each / excess) / unit)) * unit for each in size))
        least, most = area_bounds(options, 0, MAX_TILE_PIXELS)
        if least <= scaled.pixels <= most:
            return scaled
        area = min(max(scaled.pixels, least), most)
        return fit_area(size, unit, area, area)

    def parts_of(self, rows: int, columns: int) -> list[Part]:
        row = Slots(self.form.image_token_id, columns)
        later: list[Part] = ["[IMG_BREAK]", row._replace(continues=True)]
        return [row, *later * (rows - 1), "[IMG_END]"]
