"""The versions of a model in a Triton repository: which are served, and how they get there."""

import fcntl
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import get_args

from despina.convert.templates import CONFIG_FILE, kind_of, read_config, shared_parameters
from despina.errors import SetupError
from despina.formats.manifest import MANIFEST_FILE, ManifestHeader, ModelKind
from despina.formats.version_settings import VersionSettings
from despina.sources.files import explained_disk_errors, files_under

logger = logging.getLogger(__name__)

_SCRATCH = ".despina-partial"
#: Triton passes over a number with leading zeros.
_NUMBER = re.compile("0|[1-9][0-9]*")

#: Fills a scratch repository.
Writer = Callable[[Path], object]


def versions_of(model: Path) -> list[Path]:
    """Its version folders, the oldest first."""
    folders = (path for path in model.glob("[0-9]*/") if _NUMBER.fullmatch(path.name))
    return sorted(folders, key=lambda path: int(path.name))


def served_versions(model: Path) -> list[Path]:
    """Those that its version policy has Triton load. The last answers a call that names none."""
    versions = versions_of(model)
    # Reading a config brings in all of gRPC, which most starts need not wait for.
    if len(versions) < 2 or not (model / CONFIG_FILE).exists():
        return versions[-1:]
    policy = read_config(model).version_policy
    match policy.WhichOneof("policy_choice"):
        case "all":
            return versions
        case "specific":
            return [path for path in versions if int(path.name) in policy.specific.versions]
        case "latest":
            return versions[::-1][: policy.latest.num_versions][::-1]
    return versions[-1:]


def default_version(model: Path) -> Path:
    if served := served_versions(model):
        return served[-1]
    present = ", ".join(path.name for path in versions_of(model)) or "none"
    raise SetupError(
        f"{model} has no version to serve. Its version folders are: {present}. Add one, or mend "
        f"the version_policy in its {CONFIG_FILE}."
    )


def add_version(out: Path, write: Writer) -> str:
    """Moves the models that `write` makes into `out`, as one new version, and returns its name.

    Nothing that is already in `out` is changed.
    """
    with _staged(out, write) as models:
        for model in models:
            _check_same_model(out / model.name, model)
        taken = (int(each.name) for model in models for each in versions_of(out / model.name))
        version = str(max(taken, default=0) + 1)
        ours = [model for model in models if kind_of(model)]
        for model in ours:
            _settings_beside(out / model.name, shared_parameters(model)).write(model / "1")
            (model / "1").rename(model / version)
        for model in models:
            if (out / model.name).exists():
                (model / version).rename(out / model.name / version)
            else:
                model.rename(out / model.name)
    return version


def mirror(into: Path, write: Writer) -> None:
    """Makes the models in `into` the same as those that `write` makes.

    Triton loads a version again if any of its files is newer, so what is the same is not touched.
    """
    with _staged(into, write) as models:
        for model in models:
            if not (present := into / model.name).exists():
                model.rename(present)
                continue
            wanted = {version.name: version for version in versions_of(model)}
            for name, version in wanted.items():
                if not _is_laid(version, present / name):
                    with suppress(FileNotFoundError):
                        (present / name).rename(model / f"old-{name}")
                    version.rename(present / name)
            if not _is_same_file(model / CONFIG_FILE, present / CONFIG_FILE):
                (model / CONFIG_FILE).replace(present / CONFIG_FILE)
            for version in versions_of(present):
                if version.name not in wanted:
                    version.rename(model / f"old-{version.name}")


@contextmanager
def _staged(out: Path, write: Writer) -> Iterator[list[Path]]:
    """The written models, on the disk of `out`.

    Companions come first, so that a Triton that polls never sees a model without them.
    """
    with explained_disk_errors(out, "choose another folder"), _locked(out):
        scratch = out / _SCRATCH
        shutil.rmtree(scratch, ignore_errors=True)
        (scratch / "new").mkdir(parents=True)
        try:
            write(scratch / "new")
            yield sorted(
                (scratch / "new").iterdir(), key=lambda model: kind_of(model) in get_args(ModelKind)
            )
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks the folder itself, since a lock file would be litter in a user's repository."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # NFS cannot lock a folder.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _check_same_model(old: Path, new: Path) -> None:
    if not os.path.lexists(old):
        return
    kind, old_ids = kind_of(new), _model_ids(old)
    if kind is None or kind_of(old) != kind or (old_ids and not old_ids & _model_ids(new)):
        raise SetupError(
            f"{old} already holds another model. Choose another name with --served-model-name, "
            "or another folder."
        )


def _model_ids(model: Path) -> set[str]:
    ids = set()
    for manifest in model.glob(f"*/{MANIFEST_FILE}"):
        with suppress(SetupError):  # A damaged version is a reason to add another.
            ids.add(ManifestHeader.read(manifest.parent).model_id)
    return ids


def _settings_beside(model: Path, given: dict[str, str]) -> VersionSettings:
    """A new version keeps an operator's parameters, but not the first conversion's options."""
    if not model.exists():
        return VersionSettings(given=given, replaces=given)
    first, shared = VersionSettings.read(versions_of(model)[0]), shared_parameters(model)
    replaces = {
        name: value
        for name, value in sorted(shared.items())
        if name in given or first.replaces.get(name) == value
    }
    if kept := sorted(shared.keys() - replaces.keys()):
        config = model / CONFIG_FILE
        logger.info("The new version also takes %s from %s.", ", ".join(kept), config)
    return VersionSettings(given=given, replaces=replaces)


def _is_laid(wanted: Path, present: Path) -> bool:
    """What was added there, such as a pipeline's placement, does not count unless it is a link."""
    names = {path.relative_to(wanted) for path in files_under(wanted)}
    names |= {path.relative_to(present) for path in present.rglob("*") if path.is_symlink()}
    return all(_is_same_file(wanted / name, present / name) for name in names)


def _is_same_file(first: Path, second: Path) -> bool:
    if first.is_symlink() and second.is_symlink():
        return first.readlink() == second.readlink()
    are_plain = all(path.is_file() and not path.is_symlink() for path in (first, second))
    return are_plain and first.read_bytes() == second.read_bytes()
