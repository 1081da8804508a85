"""Decodes a video's file into upright RGB frames, within limits."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image

from despina.errors import RequestError, invalid
from despina.formats.vision import VideoSampling
from despina.media.sizes import Size
from despina.protocol.messages import SizeOptions

if TYPE_CHECKING:
    from av import Packet, VideoFrame, VideoStream

#: 8K fits.
MAX_PIXELS = 36_000_000
#: Two hours, at 60 frames a second.
MAX_FRAMES = 432_000

_CODECS = ("h264", "hevc", "vp8", "vp9", "av1", "mpeg4", "mpeg2video", "mjpeg")
_DEFAULT_FRAME_RATE = 24


class Clip(NamedTuple):
    size: Size
    #: Of each frame, in seconds from the first.
    times: list[float]
    duration: float

    def clock(self, frame: int) -> str:
        minutes, seconds = divmod(int(self.times[frame]), 60)
        return f"{minutes:02}:{seconds:02}"

    def count_frames(
        self, own: VideoSampling, options: SizeOptions, rounding: Callable[[float], int] = round
    ) -> int:
        """How many to show, by the options and then by the model's `own` sampling."""
        least = options.min_frames or own.min_frames
        most = options.max_frames or max(own.max_frames, least)
        wanted = rounding(self.duration * (options.fps or own.fps))
        return min(max(wanted, least), most, len(self.times))


def measure_video(data: bytes) -> Clip:
    """From the frames' own times, since a browser's recording states no duration."""
    with _opened(data) as (stream, packets):
        stamps = sorted(_stamp(each) for each in packets if not each.is_discard)
        seconds = [(stamp - stamps[0]) * (stream.time_base or 0) for stamp in stamps]
    [first] = read_video_frames(data, [0])
    count = len(seconds)
    duration = seconds[-1] * count / (count - 1) if seconds[-1] else count / _DEFAULT_FRAME_RATE
    return Clip(Size(*first.size), list(map(float, seconds)), float(duration))


def read_video_frames(data: bytes, numbers: Sequence[int]) -> Iterator[Image.Image]:
    """The numbers are in order. Only the stretches that lead up to their frames are decoded."""
    with _opened(data) as (stream, packets):
        stamps = sorted(_stamp(each) for each in packets if not each.is_discard)
        wanted = Counter(stamps[number] for number in numbers)
        for frame in _decode(stream, packets, sorted(wanted)):
            # A stream that was cut may begin with frames that cannot be decoded.
            due = [stamp for stamp in wanted if stamp <= (frame.pts or 0)]
            if repeats := sum(map(wanted.pop, due)):
                yield from [_upright(frame)] * repeats
            if not wanted:
                return
        raise _damaged()


def _decode(
    stream: "VideoStream", packets: list["Packet[VideoStream]"], stamps: list[int]
) -> Iterator["VideoFrame"]:
    """Each frame is decoded from the last key frame that is shown before it."""
    places = {_stamp(packet): place for place, packet in enumerate(packets)}
    keys = [place for place, packet in enumerate(packets) if packet.is_keyframe]
    place, shown = 0, None
    for stamp in stamps:
        earlier = (key for key in keys if key <= places[stamp] and _stamp(packets[key]) <= stamp)
        if (start := max(earlier, default=0)) > place:
            stream.codec_context.flush_buffers()
            place = start
        while place <= len(packets) and (shown is None or shown < stamp):
            for frame in stream.decode(packets[place] if place < len(packets) else None):
                shown = frame.pts
                yield frame
            place += 1


@contextmanager
def _opened(data: bytes) -> Iterator[tuple["VideoStream", list["Packet[VideoStream]"]]]:
    from despina.media.containers import open_container  # Only a decoding process needs FFmpeg.

    with open_container(data, "video") as container:
        streams = container.streams.video
        decoder = streams[0].codec_context if streams else None
        if not decoder or decoder.codec.canonical_name not in _CODECS:
            raise invalid(f"The file has no video in any of these codecs: {', '.join(_CODECS)}.")
        _check_size(decoder.width, decoder.height)
        packets = list(islice((p for p in container.demux(streams[0]) if p.size), MAX_FRAMES + 1))
        if len(packets) > MAX_FRAMES:
            raise invalid(f"A video has more than {MAX_FRAMES:,} frames. Send a part of it.")
        if all(each.is_discard for each in packets) or len(packets) < streams[0].frames // 2:
            raise _damaged()
        for packet in packets:
            packet.pts = _stamp(packet)
        yield streams[0], packets


def _stamp(packet: "Packet[VideoStream]") -> int:
    """When its frame is shown. AVI says only when it is decoded."""
    return (packet.dts or 0) if packet.pts is None else packet.pts


def _upright(frame: "VideoFrame") -> Image.Image:
    _check_size(frame.width, frame.height)
    return Image.fromarray(frame.to_ndarray(format="rgb24")).rotate(frame.rotation, expand=True)


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise invalid(f"A video's frames have more than {MAX_PIXELS:,} pixels. Scale it down.")


def _damaged() -> RequestError:
    return invalid("The video is damaged or cut short. Send the whole file.")
