import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from despina.errors import ErrorCode, RequestError
from despina.media.pictures import read_frames
from despina.protocol.messages import SizeOptions
from tests.support.pictures import BLUE, RED, WHITE, as_animation, as_file, noise, shapes

ORIENTATION = 0x0112
FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF"]


def frames(data, **options):
    return [np.asarray(frame) for frame in read_frames(data, SizeOptions(**options))]


def colour(data, x=0, y=0):
    [frame] = frames(data)
    return tuple(frame[y, x])


def refusal(data):
    with pytest.raises(RequestError) as caught:
        frames(data)
    assert caught.value.code is ErrorCode.INVALID_REQUEST
    return caught.value.message


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_gives_its_colours(format):
    data = as_file(shapes(120, 60), format)
    assert colour(data, 30, 30) == pytest.approx(RED, abs=6)
    assert colour(data, 90, 30) == pytest.approx(BLUE, abs=6)


#: How a camera stores an upright scene under each value of the EXIF tag.
AS_STORED = {
    1: lambda scene: scene,
    2: np.fliplr,
    3: lambda scene: np.rot90(scene, 2),
    4: np.flipud,
    5: lambda scene: scene.swapaxes(0, 1),
    6: np.rot90,
    7: lambda scene: np.rot90(scene, 2).swapaxes(0, 1),
    8: lambda scene: np.rot90(scene, -1),
}


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", AS_STORED)
def test_a_photo_is_turned_upright(format, orientation):
    scene = np.asarray(noise(3, 2).resize((96, 64), Image.Resampling.NEAREST))
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    stored = Image.fromarray(AS_STORED[orientation](scene))
    [frame] = frames(as_file(stored, format, exif=exif))
    np.testing.assert_allclose(frame[16::32, 16::32], scene[16::32, 16::32].astype(int), atol=8)


def test_damaged_metadata_does_not_hide_a_photo():
    data = as_file(shapes(120, 60), "JPEG", exif=b"Exif\0\0MM\0*\0\0\0\x08\xff\xff\x01")
    assert colour(data, 30, 30) == pytest.approx(RED, abs=6)


def test_a_phones_second_picture_is_not_a_frame():
    data = as_animation([Image.new("RGB", (16, 16), each) for each in (RED, BLUE)], "MPO")
    assert len(frames(data, min_frames=2)) == 1


@pytest.mark.parametrize(
    ("mode", "value", "format", "options", "seen"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", {}, WHITE),
        ("RGBA", (255, 0, 0, 128), "PNG", {}, (255, 127, 127)),
        ("RGBA", (0, 0, 0, 0), "WEBP", {}, WHITE),
        ("LA", (0, 51), "PNG", {}, (204, 204, 204)),
        ("RGB", RED, "PNG", {"transparency": RED}, WHITE),
        ("P", 0, "GIF", {"transparency": 0}, WHITE),
        ("L", 90, "JPEG", {}, (90, 90, 90)),
        ("1", 1, "PNG", {}, WHITE),
        ("I;16", 90 * 257, "PNG", {}, (90, 90, 90)),
        ("I;16B", 90 * 257, "TIFF", {}, (90, 90, 90)),
        ("CMYK", (0, 255, 255, 0), "JPEG", {}, (255, 0, 0)),
        ("CMYK", (255, 0, 0, 128), "TIFF", {}, (0, 127, 127)),
    ],
)
def test_every_kind_of_pixel_looks_as_it_would_on_a_white_page(mode, value, format, options, seen):
    data = as_file(Image.new(mode, (16, 16), value), format, **options)
    assert colour(data) == pytest.approx(seen, abs=2)


def counting(format, durations):
    """An animation whose frame n is of the grey 10 n."""
    greys = [Image.new("RGB", (16, 16), (10 * n,) * 3) for n in range(len(durations))]
    return as_animation(greys, format, durations)


def numbers(data, **options):
    return [round(frame[0, 0, 0] / 10) for frame in frames(data, **options)]


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "AVIF"])
def test_frames_are_sampled_by_time_and_not_by_number(format):
    assert numbers(counting(format, [100] * 10 + [1000])) == [2, 7, 10, 10]


@pytest.mark.parametrize(
    ("options", "sampled"),
    [
        ({}, [2, 7, 12, 17]),
        ({"fps": 1}, [5, 15]),
        ({"fps": 0.01}, [10]),
        ({"fps": 1, "min_frames": 5}, [2, 6, 10, 14, 18]),
        ({"max_frames": 2}, [5, 15]),
        ({"fps": 10}, [1, 3, 6, 8, 11, 13, 16, 18]),
        ({"min_frames": 10}, list(range(1, 20, 2))),
        ({"fps": 100, "max_frames": 100}, list(range(20))),
    ],
)
def test_options_choose_the_frames_of_two_seconds(options, sampled):
    assert numbers(counting("GIF", [100] * 20), **options) == sampled


def test_frames_without_a_duration_last_as_long_as_in_a_browser():
    assert numbers(counting("GIF", [0] * 10)) == [2, 7]


def claiming(width, height):
    """A small PNG whose header gives another size."""
    data = as_file(noise(4, 4))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize("edge", [8400, 10_000, 100_000])
def test_an_enormous_picture_is_refused_from_its_header(edge):
    assert "more than 70,000,000 pixels" in refusal(claiming(edge, edge))


def test_an_enormous_animation_is_refused_from_its_header():
    data = counting("GIF", [100] * 20)
    assert "pixels in all" in refusal(data[:6] + struct.pack("<HH", 8000, 8000) + data[10:])


@pytest.mark.parametrize(
    "data", [b"", b"<svg/>", b"%!PS-Adobe-3.0 EPSF-3.0\n", as_file(noise(8, 8), "PPM")]
)
def test_other_formats_are_refused_with_a_list_of_ours(data):
    assert "JPEG, PNG" in refusal(data)


@pytest.mark.parametrize("format", FORMATS)
def test_half_a_file_is_refused(format):
    data = as_file(noise(64, 64), format)
    assert "damaged" in refusal(data[: len(data) // 2])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_file_with_any_byte_changed_is_read_or_refused(format):
    animates = format != "JPEG"
    original = counting(format, [100] * 3) if animates else as_file(noise(16, 16), format)
    chance, outcomes = random.Random(0), set()
    for _ in range(100):
        data = bytearray(original)
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        try:
            outcomes |= {frame.shape[2] for frame in frames(bytes(data))}
        except RequestError as error:
            outcomes.add(error.code)
    assert outcomes == {3, ErrorCode.INVALID_REQUEST}


@pytest.mark.parametrize("size", [(1, 20_000_000), (20_000_000, 1)])
def test_a_sliver_is_refused_from_its_header(size):
    assert "an edge of more than 65,535" in refusal(claiming(*size))
