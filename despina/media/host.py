"""Answers the vision model's requests: pictures or ready tiles in, their embeddings out."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from despina.errors import cancelled, explain, invalid
from despina.formats.vision import FORMAT_FILE, Grid, VisionFormat
from despina.protocol.json_input import parse_json
from despina.protocol.limits import MAX_IMAGES, MAX_TENSOR_BYTES
from despina.protocol.messages import SizeOptions
from despina.protocol.tensors import Tensors
from despina.settings import DecoderSettings
from despina.media.payloads import read_base64, read_data_url
from despina.media.families.idefics3 import Tile, Tiling
from despina.media.tower import VisionTower

#: This model is not told of --packed-cache-size, so it writes nothing to that cache.
_PRIVATE_WEIGHTS = {"packed_cache_size": 0}


class VisionHost:
    def __init__(self, folder: Path, settings: DecoderSettings) -> None:
        self._form = form = VisionFormat.model_validate_json((folder / FORMAT_FILE).read_bytes())
        self._tower = VisionTower(folder, settings.model_copy(update=_PRIVATE_WEIGHTS))
        self._max_tiles = MAX_TENSOR_BYTES // (4 * form.tokens_per_tile * form.hidden_size)

    def run(self, is_cancelled: Callable[[], bool], inputs: Tensors) -> Tensors:
        tiles: Iterable[Tile]
        if inputs.keys() == {"tiles"}:
            tiles = self._checked(inputs["tiles"])
            grids = [Grid(1)] * len(inputs["tiles"])
        elif "image" in inputs and "tiles" not in inputs:
            tilings = self._read(inputs["image"], _size_options(inputs))
            tiles = (tile for tiling in tilings for tile in tiling.tiles())
            grids = [tiling.grid for tiling in tilings]
        else:
            raise invalid("Give either image, perhaps with mm_processor_kwargs, or tiles alone.")
        embeds = []
        for tile in tiles:
            if is_cancelled():
                raise cancelled()
            embeds.append(self._tower.encode(tile))
        return {"image_embeds": np.stack(embeds), "image_grids": np.array(grids, np.int32)}

    def _checked(self, tiles: NDArray[np.uint8]) -> NDArray[np.uint8]:
        size = self._form.tile_size
        if tiles.shape[1:] != (size, size, 3) or not len(tiles):
            raise invalid(f"tiles must have the shape [n, {size}, {size}, 3].")
        self._check_count(len(tiles))
        return tiles

    def _read(self, images: NDArray[Any], options: SizeOptions) -> list[Tiling]:
        if not 0 < len(images) <= MAX_IMAGES:
            raise invalid(f"image must hold from 1 to {MAX_IMAGES:,} images.")
        tilings = []
        for text in images:
            is_url = text.startswith(b"data:")
            data = read_data_url(text.decode(errors="replace")) if is_url else read_base64(text)
            tilings.append(Tiling(data, options, self._form))
            self._check_count(sum(tiling.grid.num_tiles for tiling in tilings))
        return tilings

    def _check_count(self, num_tiles: int) -> None:
        if num_tiles > self._max_tiles:
            raise invalid(
                f"The request comes to more than {self._max_tiles:,} tiles. Send fewer images, or "
                "lower max_pixels."
            )


def _size_options(inputs: Tensors) -> SizeOptions:
    name = "mm_processor_kwargs"
    given = parse_json(inputs[name][0], name) if name in inputs else {}
    try:
        return SizeOptions.model_validate(given)
    except ValidationError as error:
        raise explain(error) from None
