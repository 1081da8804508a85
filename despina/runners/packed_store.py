"""The folder of packed weights, which `paged/packed_cache.py` fills and maps.

packed/<name>/weights      as the operators read them
packed/<name>/index.json   what they were made from, their layouts and a checksum
packed/lock                held while an entry is made

Any of it may be deleted at any time. A file is never changed once it has its name, so a process
that has it mapped is not harmed.
"""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from despina.machine import cache_folder

WEIGHTS_FILE, INDEX_FILE = "weights", "index.json"
#: Of the disk, which this cache leaves to others.
_SPARE_BYTES = 2**30

#: Each file's size and two times, by its path.
Stamps = dict[str, tuple[int, int, int]]


class Index(BaseModel):
    sources: Stamps
    layouts: list[tuple[int, ...]]
    checksum: str

    @classmethod
    def read(cls, entry: Path) -> Self | None:
        try:
            return cls.model_validate_json((entry / INDEX_FILE).read_bytes())
        except (OSError, ValidationError):
            return None


class NoRoom(Exception):
    pass


def root() -> Path:
    return cache_folder("packed")


def entries() -> list[Path]:
    return sorted(filter(Path.is_dir, root().glob("*")))


def made_from(folder: Path) -> list[Path]:
    """The entries whose stored weights are in this folder."""
    folder = folder.resolve()
    return [
        entry
        for entry in entries()
        if (index := Index.read(entry))
        and any(Path(path).is_relative_to(folder) for path in index.sources)
    ]


def stamps(files: Iterable[Path]) -> Stamps:
    """The second time changes even where a tool has put the modification time back."""
    statuses = {str(file): file.stat() for file in files}
    return {path: (at.st_size, at.st_mtime_ns, at.st_ctime_ns) for path, at in statuses.items()}


def make_room(num_bytes: int, limit_bytes: int) -> None:
    """Drops the entries that nothing can use any more, and then the least recently used."""
    if num_bytes > limit_bytes:
        raise NoRoom("they are larger than --packed-cache-size")
    sizes = {}
    for entry in sorted(entries(), key=lambda entry: entry.stat().st_mtime_ns):
        if size := _usable_bytes(entry):
            sizes[entry] = size
        else:
            shutil.rmtree(entry)
    used = sum(sizes.values())
    room = min(limit_bytes, used + shutil.disk_usage(root()).free - _SPARE_BYTES)
    if num_bytes > room:
        raise NoRoom("the disk is too full")
    for entry, size in sizes.items():
        if used + num_bytes > room:
            shutil.rmtree(entry)
            used -= size


def _usable_bytes(entry: Path) -> int:
    """0 for an entry that is unfinished, or whose sources have changed or gone."""
    index = Index.read(entry)
    try:
        is_current = index and stamps(map(Path, index.sources)) == index.sources
        return (entry / WEIGHTS_FILE).stat().st_size if is_current else 0
    except OSError:
        return 0
