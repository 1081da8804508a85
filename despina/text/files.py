"""Reads the small text files of a model's folder."""

import json
from pathlib import Path
from typing import Any

from despina.errors import SetupError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(f"Cannot read {path}: {error}.") from None


def read_config(path: Path) -> dict[str, Any]:
    """The JSON object in a file that a model may or may not have."""
    if not path.exists():
        return {}
    try:
        config = json.loads(read_text(path))
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON ({error}). Download it again.") from None
    if not isinstance(config, dict):
        raise SetupError(f"{path} must hold a JSON object. Download it again.")
    return config
