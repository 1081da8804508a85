"""Reads a direct caller's `image`, or the `image_embeds` and `image_grids` sent in its place."""

import base64
from collections.abc import Iterator, Mapping
from io import BytesIO
from typing import Any

import numpy as np
from numpy.typing import NDArray

from despina.errors import ErrorCode, RequestError, invalid
from despina.formats.vision import Grid
from despina.protocol.calls import GenerationRequest
from despina.protocol.limits import MAX_IMAGES, MAX_REQUEST_BYTES, MAX_TENSOR_BYTES
from despina.protocol.messages import Image


def attach_images(request: GenerationRequest, inputs: Mapping[str, NDArray[Any]]) -> None:
    """In a conversation they open the last user message."""
    given = {name for name in inputs if name.startswith("image") and inputs[name].size}
    if not given:
        return
    if given == {"image"}:
        images = _pictures(inputs["image"])
    elif given == {"image_embeds", "image_grids"}:
        images = list(_embeddings(inputs["image_embeds"], inputs["image_grids"]))
    else:
        raise invalid("Give either image, or both image_embeds and image_grids.")
    if request.messages is None:
        request.images = images
    elif asking := [message for message in request.messages if message.role == "user"]:
        asking[-1].images = [*images, *asking[-1].images]
    else:
        raise invalid("Images need a user message to go in.", "messages")


def _pictures(texts: NDArray[Any]) -> list[Image]:
    _check_size("image", len(texts), sum(map(len, texts)), MAX_REQUEST_BYTES)
    urls = (text if text.startswith(b"data:") else b"data:;base64," + text for text in texts)
    return [Image(url=url.decode(errors="replace")) for url in urls]


def _embeddings(tiles: NDArray[Any], grid_rows: NDArray[Any]) -> Iterator[Image]:
    _check_size("image_embeds", len(grid_rows), tiles.nbytes, MAX_TENSOR_BYTES)
    grids = [Grid(*row) for row in grid_rows.tolist()]
    counts = [grid.num_tiles for grid in grids]
    if sum(counts) != len(tiles) or not all(grid.is_possible for grid in grids):
        raise invalid("image_grids does not fit image_embeds. Send both as the vision model gave.")
    for grid, own_tiles in zip(grids, np.split(tiles, np.cumsum(counts)[:-1]), strict=True):
        np.save(file := BytesIO(), own_tiles)
        yield Image(image_embeds=base64.b64encode(file.getbuffer()).decode(), image_grid=grid)


def _check_size(name: str, num_images: int, num_bytes: int, max_bytes: int) -> None:
    if num_images > MAX_IMAGES or num_bytes > max_bytes:
        message = f"{name} may hold at most {MAX_IMAGES:,} images and {max_bytes:,} bytes."
        raise RequestError(ErrorCode.REQUEST_TOO_LARGE, message, name)
