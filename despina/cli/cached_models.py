"""`despina pull`, `list` and `rm`: the models in the cache, by name."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from despina.convert import SourceSettings, cache, prepare
from despina.convert.repository import open_prepared
from despina.errors import SetupError, in_units, quoted
from despina.formats.manifest import MANIFEST_FILE
from despina.runners import packed_store
from despina.sources.files import files_under
from despina.sources.hub import download_folder
from despina.sources.locate import local_path
from despina.spellings import MaybePath
from despina.supervisor.settings import Settings

#: Stands for the packed weights of the repositories that are not in the cache.
_OTHER_PACKED = "packed-weights"


class Pull(Settings):
    model: Annotated[str, MaybePath] = Field(
        min_length=1, description="A Hugging Face id, a folder or an ONNX file. The same as MODEL."
    )


class Listing(Settings):
    download_dir: Path | None = Field(
        None, description="Where hub files are kept. Unset: the Hugging Face cache."
    )


class Removal(Listing):
    name: str = Field(min_length=1, description="As `despina list` shows it. The same as NAME.")
    downloads: bool = Field(
        False,
        description="Delete its files in the Hugging Face cache too, which other programs share.",
    )


class _Conversion(NamedTuple):
    name: str
    quantization: str
    home: Path


def pull(model: str, settings: SourceSettings) -> None:
    """Unlike `serve`, it asks the hub whether there is a newer commit."""
    if local_path(model) is None and settings.revision is None:
        settings = settings.model_copy(update={"revision": "main"})
    prepared = prepare(model, settings)
    print(f"{prepared.model_id} is ready: {prepared.quantization}, {_size(prepared.repository)}.")


def show(listing: Listing) -> None:
    rows = [("NAME", "QUANTIZATION", "CONVERTED", "PACKED", "DOWNLOADED")]
    for name, quantization, home in _conversions():
        packed = packed_store.made_from(home)
        downloads = download_folder(name, listing.download_dir)
        rows.append((name, quantization, _size(home), _size(*packed), _size(downloads)))
    if others := _other_packed():
        rows.append((_OTHER_PACKED, "-", "-", _size(*others), "-"))
    width = max(len(name) for name, *_ in rows)
    for name, quantization, converted, packed_size, downloaded in rows:
        print(
            f"{name:{width}}  {quantization:12}  {converted:>9}  {packed_size:>9}  {downloaded:>10}"
        )


def remove(removal: Removal) -> None:
    if removal.name == _OTHER_PACKED and (others := _other_packed()):
        size = _size(*others)
        _delete(others)
        print(f"Removed the packed weights of repositories outside the cache ({size}).")
        return
    name, downloads = removal.name, download_folder(removal.name, removal.download_dir)
    conversions = [each for each in _conversions() if each.name == name]
    if not (conversions or (removal.downloads and downloads.is_dir())):
        raise SetupError(f"The cache has no model {quoted(name)}. despina list shows the names.")
    for _, quantization, home in conversions:
        packed = packed_store.made_from(home)
        size = _size(home, *packed)
        _delete(packed)
        cache.remove(home, name)
        print(f"Removed {name} ({quantization}, {size}).")
    if not downloads.is_dir():
        return
    size = _size(downloads)
    if removal.downloads:
        shutil.rmtree(downloads)
        print(f"Removed its downloads ({size}).")
    else:
        print(f"Its downloads ({size}) stay in {downloads}. --downloads removes them.")


def _conversions() -> list[_Conversion]:
    # A conversion that was refused leaves only its lock.
    return sorted(_describe(home) for home in cache.homes() if any(home.glob("*/")))


def _other_packed() -> list[Path]:
    ours = {entry for home in cache.homes() for entry in packed_store.made_from(home)}
    return [entry for entry in packed_store.entries() if entry not in ours]


def _delete(packed: list[Path]) -> None:
    for entry in packed:
        shutil.rmtree(entry)


def _describe(home: Path) -> _Conversion:
    for manifest in home.glob(f"*/*/1/{MANIFEST_FILE}"):
        with suppress(SetupError):
            prepared = open_prepared(manifest.parents[1])
            is_finished = prepared.repository.name != "partial"
            return _Conversion(
                prepared.model_id, prepared.quantization if is_finished else "unfinished", home
            )
    return _Conversion(home.name, "unfinished", home)


def _size(*folders: Path) -> str:
    """A link takes no room."""
    files = (path for folder in folders for path in files_under(folder))
    total = sum(path.stat().st_size for path in files if not path.is_symlink())
    return in_units(total) if total else "-"
