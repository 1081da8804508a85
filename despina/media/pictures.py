"""Decodes a picture's file into upright RGB frames, within limits."""

import warnings
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from itertools import accumulate

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from despina.errors import RequestError, invalid
from despina.protocol.messages import SizeOptions

#: A 64-megapixel photo fits.
MAX_PIXELS = 70_000_000
#: As in JPEG. Each row of pixels costs memory and time, however short it is.
MAX_EDGE = 65_535
MAX_ANIMATION_FRAMES = 5_000
#: A frame is drawn over those before it, so all of them have to be decoded.
MAX_ANIMATION_PIXELS = 500_000_000

DEFAULT_FPS = 2.0
DEFAULT_MAX_FRAMES = 8

# Pillow knows many more, some of which run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF")
# A phone's JPEG and a TIFF may also hold several pictures, but not as an animation.
_ANIMATED_FORMATS = ("PNG", "WEBP", "GIF", "AVIF")
# Browsers show a frame for this long if it asks for next to no time.
_DEFAULT_FRAME_MS = 100
_SHORTEST_FRAME_MS = 10

# Its warnings are of damaged metadata, or of sizes that are refused here anyway.
warnings.filterwarnings("ignore", module=r"PIL\.")


def read_frames(data: bytes, options: SizeOptions) -> Iterator[Image.Image]:
    """A still's one frame, or a sample of an animation's. Each is decoded when it is asked for."""
    with _opened(data) as picture:
        for index in _sample(picture, options) if _is_animated(picture) else [0]:
            _load_frame(picture, index)
            yield _as_rgb(_upright(picture))


def is_animation(data: bytes) -> bool:
    with _opened(data) as picture:
        return _is_animated(picture)


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        picture = Image.open(BytesIO(data), formats=_FORMATS)
        _check_size(picture)
        yield picture
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise _too_large() from None
    except UnidentifiedImageError:
        raise invalid(
            f"An image is damaged, or in none of these formats: {', '.join(_FORMATS)}."
        ) from None
    except Exception as error:  # Each decoder has its own ways to fail.
        raise invalid("An image is damaged or cut short. Send the whole file.") from error


def _is_animated(picture: Image.Image) -> bool:
    return picture.format in _ANIMATED_FORMATS and getattr(picture, "is_animated", False)


def _check_size(picture: Image.Image) -> None:
    if picture.width * picture.height > MAX_PIXELS:
        raise _too_large()
    if max(picture.size) > MAX_EDGE:
        raise invalid(f"An image has an edge of more than {MAX_EDGE:,} pixels. Scale it down.")


def _too_large() -> RequestError:
    return invalid(f"An image has more than {MAX_PIXELS:,} pixels. Scale it down.")


def _load_frame(picture: Image.Image, index: int) -> None:
    picture.seek(index)
    _check_size(picture)  # A GIF's later frames may enlarge it.
    picture.load()


def _sample(picture: Image.Image, options: SizeOptions) -> list[int]:
    """The frames that show at evenly spaced times."""
    ends = list(accumulate(_durations_ms(picture)))
    count = round(ends[-1] / 1000 * (options.fps or DEFAULT_FPS))
    least = options.min_frames or 1
    count = min(max(count, least), options.max_frames or max(DEFAULT_MAX_FRAMES, least))
    if count >= len(ends):
        return list(range(len(ends)))
    return [bisect_right(ends, (step + 0.5) * ends[-1] / count) for step in range(count)]


def _durations_ms(picture: Image.Image) -> Iterator[float]:
    num_frames = getattr(picture, "n_frames", 1)
    for index in range(num_frames):
        num_pixels = num_frames * picture.width * picture.height
        if num_frames > MAX_ANIMATION_FRAMES or num_pixels > MAX_ANIMATION_PIXELS:
            raise invalid(
                f"An animation has more than {MAX_ANIMATION_FRAMES:,} frames, or more than "
                f"{MAX_ANIMATION_PIXELS:,} pixels in all. Shorten it, or scale it down."
            )
        _load_frame(picture, index)
        duration = picture.info.get("duration") or 0
        yield duration if duration > _SHORTEST_FRAME_MS else _DEFAULT_FRAME_MS


def _upright(picture: Image.Image) -> Image.Image:
    try:
        return ImageOps.exif_transpose(picture)
    except Exception:  # Viewers show a picture whose metadata is damaged, and so do we.
        return picture.copy()


def _as_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):
        # Pillow would clip 16-bit greys to white, not scale them.
        picture = Image.fromarray((np.asarray(picture) >> 8).clip(0, 255).astype(np.uint8))
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    # What lies under transparent pixels is arbitrary, and often as black as the drawing.
    white = Image.new("RGBA", picture.size, "white")
    white.alpha_composite(picture.convert("RGBA"))
    return white.convert("RGB")
