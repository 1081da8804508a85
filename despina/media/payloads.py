"""Unwraps the text in which pictures and embeddings travel."""

import binascii
from io import BytesIO
from typing import Any
from urllib.parse import unquote_to_bytes

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray
from pydantic import InstanceOf

from despina.errors import invalid
from despina.protocol.messages import Image
from despina.protocol.step import Floats

_URL_SAFE_LETTERS = bytes.maketrans(b"-_", b"+/")
_FLOAT16_MAX = 65504


class TensorImage(Image):
    """An embedding that came as a Triton tensor, and so needs no unwrapping."""

    tiles: InstanceOf[NDArray[Any]]


def read_data_url(url: str) -> bytes:
    """The declared media type counts for nothing, since clients often get it wrong."""
    header, comma, payload = url.lstrip().partition(",")
    if not (comma and header[:5].lower() == "data:"):
        raise invalid(
            "A file must be a data URL, as in data:image/png;base64,... Only the gateway "
            "fetches other URLs, from the hosts in --allowed-media-domains."
        )
    data = unquote_to_bytes(payload) if "%" in payload else payload.encode()
    return read_base64(data) if header.lower().endswith(";base64") else data


def read_base64(text: bytes) -> bytes:
    """Takes either alphabet, with or without line breaks and padding."""
    letters = text.translate(_URL_SAFE_LETTERS, delete=b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(letters + b"=" * (-len(letters) % 4), strict_mode=True)
    except binascii.Error:
        raise invalid("A file is not valid base64. Encode the whole file again.") from None


def _read_npy(text: str) -> NDArray[Any]:
    """Its header is trusted for nothing."""
    file = BytesIO(read_base64(text.encode()))
    try:
        is_first_version = npy.read_magic(file) == (1, 0)  # type: ignore[no-untyped-call]
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)  # type: ignore[no-untyped-call]
        return np.frombuffer(file.read(), dtype).reshape(shape, order="F" if is_fortran else "C")
    except Exception:  # NumPy's parser fails in many ways.
        raise invalid("image_embeds must be an array saved by numpy.save, in base64.") from None


def read_embeds(image: Image, tile_shape: tuple[int, int]) -> Floats:
    """The image's [tiles, tokens, width]."""
    values = image.tiles if isinstance(image, TensorImage) else _read_npy(image.image_embeds or "")
    if values.dtype.kind != "f" or values.shape[1:] != tile_shape or not len(values):
        raise invalid(
            f"image_embeds must be floats of the shape [tiles, {tile_shape[0]}, {tile_shape[1]}], "
            f"as the vision model gives them, not {values.dtype.name} {list(values.shape)}."
        )
    if not (np.abs(values) <= _FLOAT16_MAX).all():
        raise invalid(f"image_embeds must be finite, and at most {_FLOAT16_MAX} in size.")
    return values.astype(np.float32, order="C", copy=False)
