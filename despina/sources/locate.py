"""Tells a folder or a file from a hub id, and opens any of them."""

import os
from pathlib import Path

from despina.errors import SetupError
from despina.protocol.model_names import canonical_name
from despina.sources.gguf import GgufSource, has_only_gguf, is_gguf
from despina.sources.hub import HubSource
from despina.sources.settings import SourceSettings
from despina.sources.source import FolderSource, Source


def local_path(model: str) -> Path | None:
    """The absolute path that MODEL names, or None if it is to be read as a hub id."""
    # The `Path` methods for these would raise for an unknown ~user or an overlong name.
    path = Path(os.path.abspath(os.path.expanduser(model)))  # noqa: PTH100, PTH111
    if model and os.path.exists(path):  # noqa: PTH110
        return path
    hub_id = canonical_name(model).partition(":")[0]
    if hub_id.lower().endswith(".gguf") and "/" not in hub_id:
        raise SetupError(f"There is no file {model!r}. Check its name and folder.")
    if not hub_id or hub_id.startswith(("/", ".", "~")) or hub_id.count("/") > 1:
        raise SetupError(f"There is no folder or file {model!r}. Give a model's path or hub id.")
    return None


def open_source(model: str, settings: SourceSettings) -> Source:
    """A file that is not GGUF stands for its folder. A hub id may end in a tag, like :Q4_K_M."""
    path, tag = local_path(model), None
    if path is None:
        hub_id, _, tag = canonical_name(model).partition(":")
        source: Source = HubSource(hub_id, settings)
    elif settings.revision:
        raise SetupError(f"--revision is for hub models, and {path} is on disk. Leave it out.")
    elif path.is_file() and is_gguf(path):
        return GgufSource.of_file(path)
    else:
        source = FolderSource(path if path.is_dir() else path.parent)
    return GgufSource.chosen_from(source, tag) if tag or has_only_gguf(source) else source
