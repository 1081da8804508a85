"""Converted models, each made once. An entry appears whole or not at all.

models/<name>-<identity>/<version>/     a model repository
models/<name>-<identity>/partial/       one being made, or left by an interrupted conversion
models/<name>-<identity>/lock
"""

import json
import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

import despina
from despina.formats.manifest import FORMAT_VERSION
from despina.machine import cache_dir
from despina.protocol.tensors import triton_name
from despina.sources.files import digest, explained_disk_errors, files_under, flush_to_disk

_log = logging.getLogger(__name__)

#: Raise this whenever the same source would convert to something better than before.
_RECIPE = 7
#: The version before the newest stays, since a server that is still running may link to it.
_KEPT_VERSIONS = 2
_INVENTORY = "inventory.json"
#: What `build` keeps in this folder of its repository is there again after an interruption.
WORK_FOLDER = ".work"


def cached(
    name: str, identity: Sequence[object], version: str, build: Callable[[Path], None]
) -> Path:
    """The repository that `build` writes into a new folder, built only if it is not there.

    `identity` is where the model comes from and the options; `version` is the state of its files.
    """
    home = _models() / f"{triton_name(name)[:80]}-{digest(identity)}"
    entry = home / digest([version, FORMAT_VERSION, _RECIPE])
    if _is_whole(entry):
        return entry
    elsewhere = "choose another cache with DESPINA_CACHE_DIR"
    with explained_disk_errors(cache_dir(), elsewhere), _locked(home, name):
        if not _is_whole(entry):
            _build_entry(entry, build)
            _drop_old_versions(home)
    return entry


def homes() -> list[Path]:
    """One folder for each source and set of options."""
    return sorted(lock.parent for lock in _models().glob("*/lock"))


def remove(home: Path, name: str) -> None:
    with explained_disk_errors(home, "delete it by hand"), _locked(home, name):
        shutil.rmtree(home)


def _models() -> Path:
    return cache_dir() / "models"


@contextmanager
def _locked(home: Path, name: str) -> Iterator[None]:
    home.mkdir(parents=True, exist_ok=True)
    lock = FileLock(home / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        _log.info("Waiting for another process that is converting %s.", name)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _build_entry(entry: Path, build: Callable[[Path], None]) -> None:
    partial = entry.with_name("partial")
    _clear(partial, f"{entry.name}-{despina.__version__}")
    try:
        build(partial)
        shutil.rmtree(partial / WORK_FOLDER)
        sizes = {str(p.relative_to(partial)): p.stat().st_size for p in files_under(partial)}
        (partial / _INVENTORY).write_text(json.dumps(sizes))
        flush_to_disk(partial)
        shutil.rmtree(entry, ignore_errors=True)
        partial.rename(entry)
    except Exception:  # Which Ctrl-C is not.
        shutil.rmtree(partial, ignore_errors=True)
        raise


def _clear(partial: Path, purpose: str) -> None:
    """Leaves only the work folder, and that only if it was begun for the same `purpose`."""
    mark = partial / WORK_FOLDER / purpose
    if mark.exists():
        for model in set(partial.iterdir()) - {mark.parent}:
            shutil.rmtree(model)
    else:
        shutil.rmtree(partial, ignore_errors=True)
        mark.mkdir(parents=True)


def _is_whole(entry: Path) -> bool:
    """False too if a cleaner has taken a file, or the download that a link points to."""
    try:
        sizes = json.loads((entry / _INVENTORY).read_bytes())
        return all((entry / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def _drop_old_versions(home: Path) -> None:
    versions = sorted(filter(Path.is_dir, home.iterdir()), key=lambda p: p.stat().st_mtime_ns)
    for version in versions[:-_KEPT_VERSIONS]:
        shutil.rmtree(version, ignore_errors=True)
