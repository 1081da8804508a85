"""The stored models: those in the cache that have a name, by which a server may load them.

A name stands for what its last pull made. A hub model that was never pulled stands for its last
conversion. Any other gets a name only by a pull, since it may be private.
"""

import hashlib
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from despina.convert import cache
from despina.convert.cache import Provenance
from despina.convert.prepare import prepare
from despina.convert.repository import Prepared, open_prepared
from despina.errors import SetupError, in_units, quoted
from despina.formats.manifest import HEAD_FILE, MANIFEST_FILE
from despina.protocol.model_names import canonical_name
from despina.protocol.tensors import triton_name
from despina.runners import packed_store
from despina.sources.files import files_under
from despina.sources.locate import is_on_hub, local_path
from despina.sources.progress import OnProgress, Progress, report, reported_to
from despina.sources.settings import SourceSettings

#: Stands for the packed weights of the repositories that are not in the cache.
OTHER_PACKED = "packed-weights"


class NoSuchModel(SetupError):
    pass


@dataclass(frozen=True)
class StoredModel:
    name: str
    #: The decoder's or embedder's folder, which `prepare` opens as it is.
    path: Path
    modified_at: datetime
    #: 64 hex digits, which change with the model's files, its options and the converter.
    digest: str
    origin: Provenance


class Conversion(NamedTuple):
    """All the versions of one source with one set of options, whether it has a name or not."""

    name: str
    quantization: str
    home: Path


def stored_models() -> list[StoredModel]:
    """By name. It reads a few small files for each, and needs no network."""
    found = []
    for entry in cache.entries():
        with suppress(OSError):  # Another process is removing it.
            if origin := Provenance.read(entry):
                found.append(_stored(entry, origin))
    found.sort(key=lambda model: (model.name, model.origin.is_pulled, model.modified_at))
    return list({model.name: model for model in found}.values())


def pull(name: str, settings: SourceSettings, on_progress: OnProgress | None = None) -> Prepared:
    """Unlike `prepare`, it asks the hub whether there is a newer commit."""
    if is_on_hub(name) and settings.revision is None:
        settings = settings.model_copy(update={"revision": "main"})
    with reported_to(on_progress):
        report(Progress("pulling manifest"))
        prepared = prepare(name, settings)
    if entry := cache.entry_of(prepared.repository):
        origin = Provenance.of(
            prepared.model_id, str(local_path(name) or name), settings, is_pulled=True
        )
        origin.write(entry)
    return prepared


def open_stored(model: StoredModel) -> Prepared:
    """Never downloads. What an older converter made is first made again, from the files on disk."""
    if not model.origin.is_outdated:
        return open_prepared(model.path)

    def refuse_download(progress: Progress) -> None:
        if progress.file:
            raise SetupError(f"Its {quoted(progress.file)} is no longer on disk.")

    try:
        with reported_to(refuse_download):
            prepared = prepare(model.origin.model, model.origin.settings, must_fit=True)
    except SetupError as error:
        raise SetupError(
            f"{model.name} must be converted again for this version of Despina. {error} "
            "Pull it again."
        ) from error
    old = model.origin
    Provenance.of(old.name, old.model, old.settings, old.is_pulled).write(prepared.repository)
    return prepared


@contextmanager
def hold(model: Path) -> Iterator[None]:
    """Keeps a model in the cache, given as any folder of it, from being removed."""
    entry = cache.entry_of(model)
    # It may link to another entry.
    needed = {entry, *map(cache.entry_of, files_under(entry))} if entry else set()
    with ExitStack() as stack:
        for each in filter(None, needed):
            stack.enter_context(cache.held(each))
        yield


def remove(name: str, downloads: bool = False, download_dir: Path | None = None) -> list[str]:
    """Removes every conversion of that name, or none if one is in use. Returns what it did."""
    from despina.sources.downloads import Downloads  # It brings in the hub client.

    if name == OTHER_PACKED and (packed := other_packed()):
        size = in_units(_delete(packed))
        return [f"Removed the packed weights of repositories outside the cache ({size})."]
    name, known = canonical_name(name), conversions()
    names, own = [each.name for each in known], [each for each in known if each.name == name]
    hub = Downloads(download_dir)
    downloaded, damage = hub.size(name, names), hub.damage(name)
    if not (own or (downloads and (downloaded or damage))):
        raise NoSuchModel(f"The cache has no model {quoted(name)}. despina list shows the names.")
    if downloads and damage:
        raise SetupError(
            f"The hub client cannot read the downloads of {name}: {damage} Delete that model's "
            f"folder in {hub.folder} by hand."
        )
    done = []
    with cache.unused([each.home for each in own], name):
        for _, quantization, home in own:
            size = in_units(_delete([*packed_store.made_from(home), home]))
            done.append(f"Removed {name} ({quantization}, {size}).")
    if downloaded and downloads:
        done.append(f"Removed its downloads, which freed {in_units(hub.delete(name, names))}.")
    elif downloaded:
        size = in_units(downloaded)
        done.append(f"Its downloads ({size}) stay in {hub.folder}. --downloads removes them.")
    return done


def conversions() -> list[Conversion]:
    # A conversion that was refused leaves only its lock.
    return sorted(_describe(home) for home in cache.homes() if any(home.glob("*/")))


def other_packed() -> list[Path]:
    ours = {entry for home in cache.homes() for entry in packed_store.made_from(home)}
    return [entry for entry in packed_store.entries() if entry not in ours]


def disk_bytes(folders: Iterable[Path]) -> int:
    """A link takes no room."""
    files = (file for folder in folders for file in files_under(folder))
    return sum(file.stat().st_size for file in files if not file.is_symlink())


def _stored(entry: Path, origin: Provenance) -> StoredModel:
    return StoredModel(
        origin.name,
        entry / triton_name(origin.name),
        datetime.fromtimestamp(origin.written_at, UTC),
        hashlib.sha256(f"{entry.parent.name}/{entry.name}".encode()).hexdigest(),
        origin,
    )


def _describe(home: Path) -> Conversion:
    for manifest in home.glob(f"*/*/1/{MANIFEST_FILE}"):
        with suppress(SetupError):
            prepared = open_prepared(manifest.parents[1])
            is_finished = prepared.repository.name != "partial"
            quantization = prepared.quantization if is_finished else "unfinished"
            return Conversion(prepared.model_id, quantization, home)
    for head in home.glob(f"*/*/{HEAD_FILE}"):
        return Conversion(head.parent.name, "draft head", home)
    return Conversion(home.name, "unfinished", home)


def _delete(folders: list[Path]) -> int:
    size = disk_bytes(folders)
    for folder in folders:
        shutil.rmtree(folder)
    return size
