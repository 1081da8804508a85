"""Answers the vision model's requests: pictures or ready tiles in, their embeddings out."""

import math
from collections.abc import Callable, Generator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from despina.errors import explain, invalid
from despina.formats.vision import FORMAT_FILE, PIXELS, Grid, read_format
from despina.isolation import stop_unless_wanted, while_wanted
from despina.media.families import processor_for
from despina.media.layout import Layout
from despina.media.payloads import read_base64, read_data_url
from despina.media.sizes import Size
from despina.media.tower import TowerRunner
from despina.protocol.json_input import parse_json
from despina.protocol.limits import MAX_IMAGES, MAX_TENSOR_BYTES
from despina.protocol.messages import SizeOptions
from despina.protocol.tensors import Tensors
from despina.settings import DecoderSettings

#: This model is not told of --packed-cache-size, so it writes nothing to that cache.
_PRIVATE_WEIGHTS = {"packed_cache_size": 0}


class VisionHost:
    def __init__(self, folder: Path, settings: DecoderSettings) -> None:
        form = read_format((folder / FORMAT_FILE).read_bytes())
        self._processor = processor_for(form)
        self._tower = TowerRunner(folder, settings.model_copy(update=_PRIVATE_WEIGHTS))
        self._entry_shape = (self._processor.tokens_per_entry, form.hidden_size)

    def run(self, is_cancelled: Callable[[], bool], inputs: Tensors) -> Tensors:
        feeds: Generator[Tensors, None, None]
        if inputs.keys() == {"tiles"}:
            grids = self._grids_of(inputs["tiles"])
            feeds = ({PIXELS: tile} for tile in inputs["tiles"])
        elif "image" in inputs and "tiles" not in inputs:
            files, layouts, grids = self._read(inputs["image"], _size_options(inputs))
            feeds = _all_feeds(layouts, files)
        else:
            raise invalid("Give either image, perhaps with mm_processor_kwargs, or tiles alone.")
        embeds = []
        with while_wanted(lambda: not is_cancelled()), closing(feeds):
            for each in feeds:
                stop_unless_wanted()
                embeds.append(self._tower.encode(each).reshape(-1, *self._entry_shape))
        return {"image_embeds": np.concatenate(embeds), "image_grids": np.array(grids, np.int32)}

    def _grids_of(self, tiles: NDArray[np.uint8]) -> list[Grid]:
        count, height, width, _ = tiles.shape
        grids = [self._processor.grid_of_tile(Size(width, height))] * count
        if not grids:
            raise invalid("tiles is empty. Give at least one.")
        self._check_count(grids)
        return grids

    def _read(
        self, images: NDArray[Any], options: SizeOptions
    ) -> tuple[list[bytes], list[Layout], list[Grid]]:
        if not 0 < len(images) <= MAX_IMAGES:
            raise invalid(f"image must hold from 1 to {MAX_IMAGES:,} images.")
        files, layouts, grids = [], [], []
        for text in images:
            is_url = text.startswith(b"data:")
            data = read_data_url(text.decode(errors="replace")) if is_url else read_base64(text)
            layout = self._processor.lay_out(data, options)
            if layout.grid is None:
                raise invalid(
                    "This model would cut an image into parts, which image_grids cannot describe. "
                    "Set do_image_splitting to false, or send the image to the decoder itself."
                )
            files.append(data)
            layouts.append(layout)
            grids.append(layout.grid)
            self._check_count(grids)
        return files, layouts, grids

    def _check_count(self, grids: list[Grid]) -> None:
        most = MAX_TENSOR_BYTES // (4 * math.prod(self._entry_shape))
        if sum(map(self._processor.num_entries, grids)) > most:
            raise invalid(
                f"The request comes to more than {most:,} tiles of image_embeds. Send fewer "
                "images, or lower max_pixels."
            )


def _all_feeds(layouts: list[Layout], files: list[bytes]) -> Generator[Tensors, None, None]:
    for layout, data in zip(layouts, files, strict=True):
        yield from layout.read_feeds(data, range(layout.num_runs))


def _size_options(inputs: Tensors) -> SizeOptions:
    name = "mm_processor_kwargs"
    given = parse_json(inputs[name][0], name) if name in inputs else {}
    try:
        return SizeOptions.model_validate(given)
    except ValidationError as error:
        raise explain(error) from None
