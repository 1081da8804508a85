"""What architectures.toml says about a file's `general.architecture`."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from despina.errors import SetupError, quoted
from despina.models.readers.gguf.file import GgufFile

_TABLES = tomllib.loads(Path(__file__).with_name("architectures.toml").read_text())
ARCHITECTURES = _TABLES.pop("architectures")


@dataclass(frozen=True)
class Architecture:
    name: str
    keys: dict[str, str]
    rope_keys: dict[str, str]
    flags: dict[str, str]
    names: dict[str, str]
    config: dict[str, Any]
    #: Defaults for `rope_parameters`.
    rope: dict[str, Any] = field(default_factory=dict)
    undo: tuple[str, ...] = ()
    #: What the checkpoint calls its list of layers.
    layers: str = "layers"
    #: Whether the checkpoint too has one matrix for queries, keys and values.
    keeps_qkv_fused: bool = False
    #: Unless the file says otherwise, one layer in so many has no window.
    window_period: int | None = None
    #: Whether layers with a window have an unscaled rope of their own.
    windows_rotate_apart: bool = False
    #: Its `rope_theta`, unless the file says otherwise. None is the other layers'.
    window_theta: float | None = None

    @classmethod
    def of(cls, file: GgufFile) -> Self:
        name = str(file.keys.get("general.architecture"))
        if (kind := file.keys.get("general.type", "model")) != "model" or name == "clip":
            raise SetupError(
                f"{file.path} is not a model, but its {quoted(str(kind))}. Give the model."
            )
        if name not in ARCHITECTURES:
            raise SetupError(
                f"{file.path} has the unsupported architecture {quoted(name)}. GGUF files of these "
                f"are read: {', '.join(sorted(ARCHITECTURES))}."
            )
        return cls(name, **_entry(name))


def _entry(name: str) -> dict[str, Any]:
    own = dict(ARCHITECTURES[name])
    base = _entry(own.pop("like")) if "like" in own else _TABLES
    return base | {
        key: base.get(key, {}) | value if isinstance(value, dict) else value
        for key, value in own.items()
    }
