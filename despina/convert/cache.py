"""Converted models, each made once. An entry appears whole or not at all.

models/<name>-<identity>/<version>/     an entry: a repository, its inventory and its `Provenance`
models/<name>-<identity>/partial/       one being made, or left by an interrupted conversion
models/<name>-<identity>/lock
"""

import fcntl
import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

import despina
from despina.errors import SetupError
from despina.formats.manifest import FORMAT_VERSION
from despina.machine import cache_dir, cache_folder
from despina.protocol.tensors import triton_name
from despina.sources.files import digest, explained_disk_errors, files_under, flush_to_disk
from despina.sources.settings import SourceSettings

_log = logging.getLogger(__name__)

#: Raise this whenever the same source would convert to something better than before.
RECIPE = 12
#: The version before the newest stays, since a server that is starting may not hold it yet.
_KEPT_VERSIONS = 2
_INVENTORY, _ORIGIN = "inventory.json", "origin.json"
#: What `build` keeps in this folder of its repository is there again after an interruption.
WORK_FOLDER = ".work"


class ModelInUse(SetupError):
    pass


class Provenance(BaseModel):
    """Gives an entry a name, and says how to make it again."""

    name: str
    #: A hub id or an absolute path.
    model: str
    settings: SourceSettings
    is_pulled: bool
    recipe: int
    written_at: float

    @classmethod
    def of(cls, name: str, model: str, settings: SourceSettings, is_pulled: bool) -> Self:
        # A branch's name would ask the hub again, and without one the last listing of main is used.
        revision = None if settings.revision == "main" else settings.revision
        return cls(
            name=name,
            model=model,
            settings=settings.model_copy(update={"hf_token": None, "revision": revision}),
            is_pulled=is_pulled,
            recipe=RECIPE,
            written_at=time.time(),
        )

    @classmethod
    def read(cls, entry: Path) -> Self | None:
        try:
            return cls.model_validate_json((entry / _ORIGIN).read_bytes())
        except (OSError, ValidationError):
            return None

    @property
    def is_outdated(self) -> bool:
        return self.recipe != RECIPE

    def write(self, entry: Path) -> None:
        draft = entry / f"{_ORIGIN}.{os.getpid()}"
        draft.write_text(self.model_dump_json(exclude_defaults=True), "utf-8")
        draft.replace(entry / _ORIGIN)


def cached(
    name: str, identity: Sequence[object], version: str, build: Callable[[Path], None]
) -> Path:
    """The repository that `build` writes into a new folder, built only if it is not there.

    `identity` is where the model comes from and the options; `version` is the state of its files.
    """
    home = _models() / f"{triton_name(name)[:80]}-{digest(identity)}"
    entry = home / digest([version, FORMAT_VERSION, RECIPE])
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


def entries() -> list[Path]:
    versions = (path.parent for path in _models().glob(f"*/*/{_INVENTORY}"))
    return [entry for entry in versions if entry.name != "partial" and _is_whole(entry)]


def entry_of(path: Path) -> Path | None:
    """The entry that a file or folder is in, or that a link leads into."""
    path, models = path.resolve(), _models().resolve()
    return next((each for each in (path, *path.parents) if each.parent.parent == models), None)


def inventory(entry: Path) -> dict[str, int]:
    """Each file's size."""
    sizes: dict[str, int] = json.loads((entry / _INVENTORY).read_bytes())
    return sizes


@contextmanager
def held(entry: Path) -> Iterator[None]:
    """Any number of processes may hold an entry, and it stays until the last has let go."""
    with ExitStack() as stack:
        with suppress(FileNotFoundError):
            stack.enter_context(_flocked(entry, "rb", fcntl.LOCK_SH))
        if not (entry / _INVENTORY).exists():
            raise SetupError(f"{entry} has just been removed. Pull the model again.")
        yield


@contextmanager
def unused(homes: Iterable[Path], name: str) -> Iterator[None]:
    """For deleting them: until it ends, no process converts into these or takes hold of them."""
    with explained_disk_errors(_models(), "delete it by hand"), ExitStack() as stack:
        try:
            for home in homes:
                stack.enter_context(FileLock(home / "lock", blocking=False))
                for path in home.glob(f"*/{_INVENTORY}"):
                    stack.enter_context(_alone(path.parent))
        except (BlockingIOError, Timeout):
            raise ModelInUse(
                f"{name} is in use, by a server or a conversion. Unload it or stop that first."
            ) from None
        yield


def _alone(entry: Path) -> AbstractContextManager[None]:
    """On NFS, only a file that is open for writing takes this lock."""
    return _flocked(entry, "ab", fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def _flocked(entry: Path, mode: str, operation: int) -> Iterator[None]:
    with (entry / _INVENTORY).open(mode) as file:
        fcntl.flock(file, operation)
        try:
            yield
        finally:  # Closing would not do, since a forked child has the file open too.
            fcntl.flock(file, fcntl.LOCK_UN)


def _models() -> Path:
    return cache_folder("models")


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
        sizes = inventory(entry)
        return all((entry / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def _drop_old_versions(home: Path) -> None:
    versions = sorted(filter(Path.is_dir, home.iterdir()), key=lambda p: p.stat().st_mtime_ns)
    origins = {version: Provenance.read(version) for version in versions}
    pulls = {
        path: origin.written_at for path, origin in origins.items() if origin and origin.is_pulled
    }
    last_pulled = max(pulls, key=pulls.__getitem__, default=None)
    for version in set(versions[:-_KEPT_VERSIONS]) - {last_pulled}:
        with suppress(OSError), _alone(version):
            shutil.rmtree(version)
