"""`despina pull`, `list` and `rm`: the models in the cache, by name."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from despina.convert import SourceSettings, store
from despina.errors import in_units
from despina.runners import packed_store
from despina.spellings import MaybePath
from despina.supervisor.settings import Settings


class PullSettings(Settings):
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


def pull(model: str, settings: SourceSettings) -> None:
    prepared = store.pull(model, settings)
    print(f"{prepared.model_id} is ready: {prepared.quantization}, {_size([prepared.repository])}.")


def show(listing: Listing) -> None:
    from despina.sources.downloads import Downloads  # It brings in the hub client.

    conversions, downloads = store.conversions(), Downloads(listing.download_dir)
    names = [each.name for each in conversions]
    rows = [("NAME", "QUANTIZATION", "CONVERTED", "PACKED", "DOWNLOADED")]
    for name, quantization, home in conversions:
        sizes = _size([home]), _size(packed_store.made_from(home))
        rows.append((name, quantization, *sizes, _spelled(downloads.size(name, names))))
    if others := store.other_packed():
        rows.append((store.OTHER_PACKED, "-", "-", _size(others), "-"))
    width = max(len(name) for name, *_ in rows)
    for name, quantization, converted, packed, downloaded in rows:
        print(f"{name:{width}}  {quantization:12}  {converted:>9}  {packed:>9}  {downloaded:>10}")


def remove(removal: Removal) -> None:
    print(*store.remove(removal.name, removal.downloads, removal.download_dir), sep="\n")


def _size(folders: list[Path]) -> str:
    return _spelled(store.disk_bytes(folders))


def _spelled(num_bytes: int) -> str:
    return in_units(num_bytes) if num_bytes else "-"
