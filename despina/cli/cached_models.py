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
from despina.sources.hub import download_folder, downloaded_files
from despina.sources.locate import local_path
from despina.spellings import MaybePath
from despina.supervisor.settings import Settings

#: Stands for the packed weights of the repositories that are not in the cache.
_OTHER_PACKED = "packed-weights"


class Pull(Settings):
    model: Annotated[str, MaybePath] = Field(
        min_length=1,
        description="A Hugging Face id, a folder, or a GGUF or ONNX file. The same as MODEL.",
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
        downloads = downloaded_files(name, listing.download_dir)
        rows.append((name, quantization, _size(home), _size(*packed), _size(*downloads)))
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
    name, downloads = removal.name, downloaded_files(removal.name, removal.download_dir)
    conversions = [each for each in _conversions() if each.name == name]
    if not (conversions or (removal.downloads and downloads)):
        raise SetupError(f"The cache has no model {quoted(name)}. despina list shows the names.")
    for _, quantization, home in conversions:
        packed = packed_store.made_from(home)
        size = _size(home, *packed)
        _delete(packed)
        cache.remove(home, name)
        print(f"Removed {name} ({quantization}, {size}).")
    if not downloads:
        return
    hub_id, _, tag = name.partition(":")
    size, folder = _size(*downloads), download_folder(hub_id, removal.download_dir)
    if not removal.downloads:
        print(f"Its downloads ({size}) stay in {folder}. --downloads removes them.")
        return
    if tag:  # The repository's other files are other models.
        for path in downloads:
            path.unlink(missing_ok=True)
    else:
        shutil.rmtree(folder)
    print(f"Removed its downloads ({size}).")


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


def _size(*paths: Path) -> str:
    """Of files and folders. A link takes no room."""
    files = (file for path in paths for file in (files_under(path) if path.is_dir() else [path]))
    total = sum(path.stat().st_size for path in files if not path.is_symlink())
    return in_units(total) if total else "-"
