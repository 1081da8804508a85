"""Pictures drawn in code, and the forms in which callers send them."""

import base64
from io import BytesIO

import numpy as np
from PIL import Image

RED, GREEN, BLUE, WHITE = (220, 30, 30), (30, 160, 60), (30, 60, 220), (255, 255, 255)


def noise(width, height, seed=0):
    """Every pixel matters in it, so any slip in scaling or cutting shows."""
    pixels = np.random.RandomState(seed).randint(0, 256, (height, width, 3))
    return Image.fromarray(pixels.astype(np.uint8))


def shapes(width, height, disc=RED, square=BLUE):
    """A disc on the left and a square on the right, on white."""
    y, x = np.ogrid[:height, :width]
    radius = min(width // 5, height // 3)
    pixels = np.full((height, width, 3), 255, np.uint8)
    pixels[(x - width // 4) ** 2 + (y - height // 2) ** 2 < radius**2] = disc
    pixels[(abs(x - 3 * width // 4) < radius) & (abs(y - height // 2) < radius)] = square
    return Image.fromarray(pixels)


def as_file(picture, format="PNG", **options):
    picture.save(file := BytesIO(), format, **options)
    return file.getvalue()


def as_animation(frames, format="PNG", duration=100, **options):
    first, *rest = frames
    return as_file(first, format, save_all=True, append_images=rest, duration=duration, **options)


def as_base64(picture):
    """Takes a picture, or the bytes of a file."""
    return base64.b64encode(picture if isinstance(picture, bytes) else as_file(picture)).decode()


def as_embeds(array):
    np.save(file := BytesIO(), array)
    return as_base64(file.getvalue())


def data_url(picture):
    return f"data:image/png;base64,{as_base64(picture)}"


def image_part(picture, **fields):
    """Takes a URL as well."""
    url = picture if isinstance(picture, str) else data_url(picture)
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def asking(*parts):
    """One user message, of texts, pictures and ready parts."""
    return [{"role": "user", "content": [as_part(part) for part in parts]}]


def as_part(part):
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return part if isinstance(part, dict) else image_part(part)


def as_video(frames, rate=10, format="mp4", codec="libx264rgb", rotation=0, **options):
    """Without loss, unless another codec is named."""
    import av  # The scripts that record references do without it.

    lossless = {"crf": "0"} if codec == "libx264rgb" else {}
    with av.open(file := BytesIO(), "w", format, options=options) as container:
        stream = container.add_stream(codec, rate, {"g": "8", **lossless})
        stream.width, stream.height = frames[0].size
        stream.pix_fmt = "rgb24" if codec == "libx264rgb" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in [*map(av.VideoFrame.from_image, frames), None]:
            container.mux(stream.encode(frame))
    return file.getvalue()


def video_part(data, **fields):
    url = f"data:video/mp4;base64,{as_base64(data)}"
    return {"type": "video_url", "video_url": {"url": url, **fields}}
