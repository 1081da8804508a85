"""Opens an audio or video file with FFmpeg. Call it only in a process of `despina.isolation`."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO

import av
from av.container import InputContainer

from despina.errors import invalid

#: By FFmpeg's name. It knows hundreds more, among them playlists, which name other files and URLs.
_FORMATS = {
    "mp3": "MP3",
    "mov": "MP4, M4A, MOV",
    "wav": "WAV",
    "matroska": "WebM, MKV",
    "ogg": "Ogg",
    "flac": "FLAC",
    "aac": "AAC",
    "aiff": "AIFF",
    "avi": "AVI",
    "mpeg": "MPEG",
}
_OPTIONS = {"format_whitelist": ",".join(_FORMATS), "protocol_whitelist": "none"}


@contextmanager
def open_container(data: bytes, noun: str) -> Iterator[InputContainer]:
    """What the bytes hold decides the format. `noun` is what an error calls the file."""
    try:
        file = av.open(BytesIO(data), "r", container_options=_OPTIONS, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError):  # The last two are a seek's, by a damaged index.
        formats = ", ".join(_FORMATS.values())
        raise invalid(f"The {noun} is damaged, or in none of these formats: {formats}.") from None
    try:
        with file:
            yield file
    except (av.FFmpegError, OSError, ValueError):
        raise invalid(f"The {noun} is damaged or cut short. Send the whole file.") from None
