"""Tells a folder or a file from a hub id or a name in Ollama, and opens any of them."""

import os
from pathlib import Path

from despina.errors import SetupError
from despina.protocol.model_names import canonical_name
from despina.sources.gguf import GgufSource, has_only_gguf, is_gguf
from despina.sources.hub import HubSource
from despina.sources.ollama import OLLAMA_NAME, find_manifest, open_pulled
from despina.sources.settings import SourceSettings
from despina.sources.source import FolderSource, Source


def local_path(model: str) -> Path | None:
    """The absolute path that MODEL names, or None if it is a name."""
    # The `Path` methods for these would raise for an unknown ~user or an overlong name.
    path = Path(os.path.abspath(os.path.expanduser(model)))  # noqa: PTH100, PTH111
    if model and os.path.exists(path):  # noqa: PTH110
        return path
    hub_id = canonical_name(model).partition(":")[0]
    if hub_id.lower().endswith(".gguf") and "/" not in hub_id:
        raise SetupError(f"There is no file {model!r}. Check its name and folder.")
    is_too_deep = hub_id.count("/") > 1 and not OLLAMA_NAME.fullmatch(hub_id)
    if not hub_id or hub_id.startswith(("/", ".", "~")) or is_too_deep:
        raise SetupError(f"There is no folder or file {model!r}. Give a model's path or hub id.")
    return None


def is_on_hub(model: str) -> bool:
    return local_path(model) is None and find_manifest(model) is None


def open_source(model: str, settings: SourceSettings) -> Source:
    """A file that is not GGUF stands for its folder. A hub id may end in a tag, like :Q4_K_M."""
    path, tag = local_path(model), None
    if settings.revision and not is_on_hub(model):
        raise SetupError(f"--revision is for hub models, and {model} is on disk. Leave it out.")
    if path and path.is_file() and is_gguf(path):
        return GgufSource.of_file(path)
    if path:
        source: Source = FolderSource(path if path.is_dir() else path.parent)
    elif manifest := find_manifest(model):
        return open_pulled(canonical_name(model), manifest)
    else:
        hub_id, _, tag = canonical_name(model).partition(":")
        source = HubSource(hub_id, settings)
    return GgufSource.chosen_from(source, tag) if tag or has_only_gguf(source) else source
