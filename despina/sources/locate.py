"""Tells a folder from a hub id, and opens either."""

import os
from pathlib import Path

from despina.errors import SetupError
from despina.sources.hub import HubSource
from despina.sources.settings import SourceSettings
from despina.sources.source import FolderSource, Source


def local_path(model: str) -> Path | None:
    """The absolute path that MODEL names, or None if it is to be read as a hub id."""
    # The `Path` methods for these would raise for an unknown ~user or an overlong name.
    path = Path(os.path.abspath(os.path.expanduser(model)))  # noqa: PTH100, PTH111
    if model and os.path.exists(path):  # noqa: PTH110
        return path
    if not model or model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise SetupError(f"There is no folder {model!r}. Give a model's folder or its hub id.")
    return None


def open_source(model: str, settings: SourceSettings) -> Source:
    """A path that names a file stands for the folder that holds it."""
    path = local_path(model)
    if path is None:
        return HubSource(model, settings)
    if settings.revision:
        raise SetupError(f"--revision is for hub models, and {path} is on disk. Leave it out.")
    return FolderSource(path if path.is_dir() else path.parent)
