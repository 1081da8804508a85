"""A file that has not been downloaded, of which a header can be read all the same."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

#: Of one request. A GGUF header takes from one to sixteen of them.
RANGE_BYTES = 2**20


@dataclass(frozen=True)
class RemoteFile:
    #: Where it will be.
    path: Path
    size: int
    #: Takes a start and a stop.
    read_range: Callable[[int, int], bytes]

    def open(self, _mode: Literal["rb"]) -> io.BufferedReader:
        """The downloaded file, once there is one."""
        if self.path.exists():
            return self.path.open("rb")
        return io.BufferedReader(_Ranges(self), RANGE_BYTES)


def path_of(file: Path | RemoteFile) -> Path:
    return file.path if isinstance(file, RemoteFile) else file


def size_of(file: Path | RemoteFile) -> int:
    return file.size if isinstance(file, RemoteFile) else file.stat().st_size


class _Ranges(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._position + len(buffer), self._file.size)
        data = self._file.read_range(self._position, stop) if stop > self._position else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
