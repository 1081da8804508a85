"""A folder of checksummed entries, bounded in size. Several processes may share it.

    despina-kv-<uid>/<name>.kv   the bytes, then the CRC-32 of the name and the bytes
    despina-kv-<uid>/usage       no less than the size of all entries
    despina-kv-<uid>/lock        held by whoever adds or removes entries

Nothing is synced: an entry that a crash has left incomplete fails its checksum.
"""

import errno
import os
import stat
import time
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from despina.kv_cache.connector import Bytes

_SUFFIX = ".kv"
_CHECKSUM_BYTES = 4
_LOCK_SECONDS = 10
#: A full folder is cut down to this share, so that it is seldom listed.
_KEPT_SHARE = 0.9


class DiskStore:
    """One thread may write while others read. Its methods raise only `OSError`."""

    def __init__(self, parent: Path, max_bytes: int) -> None:
        self.folder = parent / f"despina-kv-{os.geteuid()}"
        #: This much that is written at once will all be kept.
        self.room = int(max_bytes * _KEPT_SHARE)
        self._max_bytes = max_bytes
        self._lock = FileLock(self.folder / "lock", _LOCK_SECONDS, mode=0o600)
        self._names: set[str] = set()
        try:
            self._make_folder()
            with self._lock:
                self._write_usage(self._trim(max_bytes))
        except OSError as error:
            # These pass by themselves, and cost only what cannot be written meanwhile.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) and not isinstance(error, Timeout):
                raise

    def __contains__(self, name: str) -> bool:
        """From memory. What other processes add is seen only when the folder is next listed."""
        return name in self._names

    def read(self, name: str, num_bytes: int) -> Bytes:
        """An entry that turns out missing or damaged is forgotten."""
        path = self._path(name)
        try:
            entry = np.empty(num_bytes + _CHECKSUM_BYTES, np.uint8)
            with path.open("rb") as file:
                size = file.readinto(entry.data)
            data, checksum = entry[:num_bytes], entry[num_bytes:].tobytes()
            if size != len(entry) or checksum != _checksum(name, data):
                raise OSError(f"{path} is damaged")
        except OSError:
            self._names.discard(name)
            raise
        self.touch(name, time.time_ns())
        return data

    def write(self, name: str, data: Bytes, used_at_ns: int) -> None:
        """The entries that were used longest ago make way for it."""
        if self.touch(name, used_at_ns):
            return
        if (size := len(data) + _CHECKSUM_BYTES) > self.room:
            raise OSError(f"an entry of {size:,} bytes does not fit in --kv-offloading-size")
        self._make_folder()
        partial = self.folder / "partial"
        with self._lock:
            if (usage := self._read_usage()) + size > self._max_bytes:
                usage = self._trim(min(self.room, self._max_bytes - size))
            self._write_usage(usage + size)
            try:
                _write_private(partial, data.data, _checksum(name, data))
                os.utime(partial, ns=(used_at_ns, used_at_ns))
                partial.replace(self._path(name))
            finally:
                partial.unlink(missing_ok=True)
            self._names.add(name)

    def touch(self, name: str, used_at_ns: int) -> bool:
        """False if there is no such entry."""
        if name in self._names:
            try:
                os.utime(self._path(name), ns=(used_at_ns, used_at_ns))
            except OSError:
                self._names.discard(name)
        return name in self._names

    def _make_folder(self) -> None:
        self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.folder.mkdir(0o700, exist_ok=True)
        found = self.folder.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise OSError(f"{self.folder} is a link, or belongs to another user")
        self.folder.chmod(0o700)

    def _trim(self, max_bytes: int) -> int:
        """Lists the folder, and keeps the newest entries that fit. Returns their size."""
        (self.folder / "partial").unlink(missing_ok=True)
        entries = [(path.stat(), path) for path in self.folder.glob(f"*{_SUFFIX}")]
        entries.sort(key=lambda entry: entry[0].st_mtime_ns, reverse=True)
        usage = sum(found.st_size for found, _ in entries)
        while usage > max_bytes:
            found, path = entries.pop()
            path.unlink()
            usage -= found.st_size
        self._names = {path.stem for _, path in entries}
        return usage

    def _read_usage(self) -> int:
        """A figure that cannot be read counts as full, so that it is measured again."""
        with suppress(OSError, ValueError):
            return abs(int((self.folder / "usage").read_bytes()))
        return self._max_bytes

    def _write_usage(self, usage: int) -> None:
        _write_private(self.folder / "usage", b"%d" % usage)

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}{_SUFFIX}"


def _checksum(name: str, data: Bytes) -> bytes:
    return zlib.crc32(data.data, zlib.crc32(name.encode())).to_bytes(_CHECKSUM_BYTES)


def _write_private(path: Path, *parts: memoryview | bytes) -> None:
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.writelines(parts)
