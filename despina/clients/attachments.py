"""Files that `despina chat` sends with a question."""

import base64
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from despina.errors import SetupError
from despina.protocol.limits import MAX_AUDIO_BYTES

#: By the type of a chat's part.
_SUFFIXES = {
    "image_url": "jpg jpeg png webp gif avif bmp tif tiff",
    "video_url": "mp4 m4v mov webm mkv avi mpg mpeg",
    "audio_url": "mp3 m4a wav ogg oga opus flac aac aif aiff weba",
}
_PART_TYPES = {f".{each}": kind for kind, names in _SUFFIXES.items() for each in names.split()}


class AttachedFile(NamedTuple):
    path: Path
    data: bytes

    @classmethod
    def read(cls, name: str) -> Self:
        try:
            with (path := Path(name).expanduser()).open("rb") as file:
                data = file.read(MAX_AUDIO_BYTES + 1)
        except (OSError, RuntimeError, ValueError) as error:
            raise SetupError(f"Cannot read {name}: {getattr(error, 'strerror', error)}.") from None
        if len(data) > MAX_AUDIO_BYTES:
            raise SetupError(f"{name} is larger than {MAX_AUDIO_BYTES >> 20} MiB. Send a part.")
        return cls(path, data)

    def as_part(self) -> dict[str, Any]:
        """With any other suffix it is a document, which the server takes if it is text."""
        kind = _PART_TYPES.get(self.path.suffix.lower(), "file")
        url = f"data:;base64,{base64.b64encode(self.data).decode()}"
        fields = {"filename": self.path.name, "file_data": url} if kind == "file" else {"url": url}
        return {"type": kind, kind: fields}


def typed_path(text: str) -> str:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    with suppress(ValueError):
        if len(words := shlex.split(text)) == 1:
            return words[0]
    return text
