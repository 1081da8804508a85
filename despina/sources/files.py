"""Small things about files that every part of a conversion needs."""

import errno
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from despina.errors import SetupError

MAX_JSON_BYTES = 64 * 2**20
_LFS_POINTER = b"version https://git-lfs."

#: Triton puts a version folder on Python's path, so code that is stored there could get run.
CODE_SUFFIXES = (".py", ".pyc", ".so")


def digest(value: object) -> str:
    """A short name for any JSON value."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def damaged(path: Path, reason: object) -> SetupError:
    if not path.exists():  # Only its header was read, from the hub.
        return SetupError(f"{path.name} is damaged on the hub ({reason}). Choose another file.")
    # In the hub's cache the path is a link, and deleting only that would keep the bad file.
    return SetupError(
        f"{path} is damaged or cut short ({reason}). Delete {path.resolve()} and download or "
        "copy it again."
    )


def unreadable_weights(path: Path, reason: object) -> SetupError:
    with suppress(FileNotFoundError), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            return SetupError(
                f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` there."
            )
    return damaged(path, reason)


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is larger than {MAX_JSON_BYTES >> 20} MiB")
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from error
    if not isinstance(value, dict):
        raise damaged(path, "it is not a JSON object")
    return value


def files_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def flush_to_disk(folder: Path) -> None:
    """Without this, a power cut could keep a folder's new name but lose what is in it."""
    for path in files_under(folder):
        if not path.is_symlink():
            with path.open("rb") as file:
                os.fsync(file.fileno())


@contextmanager
def explained_disk_errors(folder: Path, elsewhere: str) -> Iterator[None]:
    """For work that writes into `folder`. `elsewhere` says how to choose another one."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            message = f"The disk that holds {folder} is full. Free some space, or {elsewhere}."
        else:
            message = (
                f"Cannot use {error.filename or folder}: {error.strerror or error}. Check that "
                f"path and its permissions, or {elsewhere}."
            )
        raise SetupError(message) from error
