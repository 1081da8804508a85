"""A model's files, whether they are in a folder or on the hub."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from despina.errors import SetupError, quoted
from despina.sources.files import digest, read_json_object
from despina.sources.remote import RemoteFile

MAX_FILES = 10_000
_MAX_DEPTH = 3
_SAMPLED_BYTES = 2**16
#: Files that change beside a model, such as nohup.out, and must not cause a new conversion.
_UNREAD_SUFFIXES = (".log", ".out", ".md", ".py", ".pyc", ".ipynb")


class Source(ABC):
    #: For messages, and the default model id.
    name: str
    #: The hub id or the absolute path.
    origin: str
    #: Relative to the root, with forward slashes.
    files: tuple[str, ...]

    @property
    @abstractmethod
    def version(self) -> str:
        """Changes whenever the files do."""

    def fetch(self, names: Iterable[str]) -> Path:
        """Makes these files available, and returns the folder that they are relative to."""
        names = list(names)
        for name in names:
            if name not in self.files:
                raise SetupError(
                    f"{self.origin} has no file {quoted(name)}. Check the name, and that the "
                    "model was downloaded or copied whole."
                )
        return self._fetch(names)

    def path(self, name: str) -> Path:
        return self.fetch([name]) / name

    def peek(self, name: str) -> Path | RemoteFile:
        """Like `path`, but it downloads nothing."""
        return self.path(name)

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        return read_json_object(self.path(name)) if name in self.files else {}

    @abstractmethod
    def remember(self) -> None:
        """Called once this version has converted, so that the next start finds it offline."""

    @abstractmethod
    def _fetch(self, names: list[str]) -> Path: ...


class FolderSource(Source):
    def __init__(self, folder: Path, names: Iterable[str] | None = None) -> None:
        """With `names`, the folder's other files are left out."""
        self._folder = folder
        self.name = folder.name
        self.origin = str(folder)
        if names is None:
            paths = _visible_files(folder, _MAX_DEPTH)
            names = (path.relative_to(folder).as_posix() for path in paths)
        self.files = tuple(islice(names, MAX_FILES + 1))
        if len(self.files) > MAX_FILES:
            raise SetupError(
                f"{folder} holds more than {MAX_FILES:,} files. Name the model's own folder."
            )

    @cached_property
    def version(self) -> str:
        names = [name for name in self.files if not name.endswith(_UNREAD_SUFFIXES)]
        return digest([[name, _fingerprint(self._folder / name)] for name in names])

    def remember(self) -> None:
        """A folder is read afresh at each start."""

    def _fetch(self, names: list[str]) -> Path:
        return self._folder


def _visible_files(folder: Path, depth: int) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or not os.access(path, os.R_OK):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and depth > 0:
            yield from _visible_files(path, depth - 1)


def _fingerprint(path: Path) -> list[int | str]:
    """Hashing gigabytes would slow every start. The samples catch tools that fix file times."""
    status = path.stat()
    samples = hashlib.sha256()
    with path.open("rb") as file:
        for offset in (0, status.st_size // 2, max(0, status.st_size - _SAMPLED_BYTES)):
            samples.update(os.pread(file.fileno(), _SAMPLED_BYTES, offset))
    return [status.st_size, status.st_mtime_ns, samples.hexdigest()]
