import numpy as np
import pytest
from PIL import Image

from despina.errors import RequestError
from despina.media import videos
from despina.media.videos import measure_video, read_video_frames
from tests.support.pictures import as_file, as_video, noise

FRAMES = [noise(32, 16, seed) for seed in range(30)]
#: Each frame's number can be read from it, whatever a codec loses.
GREYS = [Image.new("RGB", (32, 16), (8 * number,) * 3) for number in range(30)]


def test_frames_come_exactly_and_may_be_repeated():
    numbers = [0, 7, 8, 8, 25, 29]
    read = read_video_frames(as_video(FRAMES), numbers)
    np.testing.assert_array_equal([*read], [FRAMES[number] for number in numbers])


@pytest.mark.parametrize(
    ("format", "codec", "options"),
    [
        ("mp4", "libx264", {}),
        ("mov", "mpeg4", {}),
        ("matroska", "libx264", {}),
        ("avi", "mpeg4", {}),
        ("webm", "libvpx-vp9", {}),
        ("webm", "libvpx", {"live": "1"}),  # As a browser records it, with no duration.
    ],
)
def test_each_format_gives_its_frames_and_their_times(format, codec, options):
    data = as_video(GREYS, 10, format, codec, **options)
    clip = measure_video(data)
    assert (clip.size, clip.duration, clip.times[25]) == ((32, 16), 3, 2.5)
    numbers = [1, 2, 15, 17, 29]
    assert [round(np.mean(each) / 8) for each in read_video_frames(data, numbers)] == numbers


def test_a_phones_rotation_is_applied():
    data = as_video(FRAMES[:2], rotation=-90)
    assert measure_video(data).size == (16, 32)
    [frame] = read_video_frames(data, [1])
    np.testing.assert_array_equal(frame, np.rot90(FRAMES[1], -1))


def test_a_playlist_opens_no_other_file(tmp_path):
    (tmp_path / "own.ts").write_bytes(as_video(GREYS, format="mpegts", codec="libx264"))
    lines = ["#EXTM3U", "#EXT-X-TARGETDURATION:3", "#EXTINF:3,", f"{tmp_path}/own.ts"]
    with pytest.raises(RequestError, match="formats"):
        measure_video("\n".join([*lines, "#EXT-X-ENDLIST"]).encode())


def test_what_is_no_whole_video_is_refused():
    indexed_first = as_video(FRAMES, movflags="frag_keyframe+empty_moov")
    for data in (b"", b"text", as_file(FRAMES[0]), as_video(FRAMES)[:9000], indexed_first[:900]):
        with pytest.raises(RequestError, match="damaged"):
            measure_video(data)


@pytest.mark.parametrize(("limit", "value"), [("MAX_FRAMES", 29), ("MAX_PIXELS", 511)])
def test_limits(monkeypatch, limit, value):
    monkeypatch.setattr(videos, limit, value)
    with pytest.raises(RequestError, match=f"more than {value}"):
        measure_video(as_video(FRAMES))
