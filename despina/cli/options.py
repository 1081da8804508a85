"""An option is a field of a settings model. Its flag, variable and config key derive from it."""

import difflib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ByteSize
from pydantic.fields import FieldInfo

from despina.spellings import MaybePath

_PLACEHOLDERS: dict[Any, str] = {int: "N", float: "X", ByteSize: "SIZE", Path: "PATH", dict: "JSON"}


@dataclass(frozen=True)
class Option:
    name: str
    field: FieldInfo

    @property
    def flag(self) -> str:
        return flag_of(self.name)

    @property
    def is_switch(self) -> bool:
        return self._kind is bool

    @property
    def is_path(self) -> bool:
        return self._kind is Path and MaybePath not in self.field.metadata

    @property
    def takes_several(self) -> bool:
        return self._kind is list or self.name == "lora_modules"

    @property
    def placeholder(self) -> str:
        """What stands for the value in help: its choices, or a word for its type."""
        if self._kind is Literal:
            return "|".join(map(str, get_args(_bare(self.field.annotation))))
        return "TEXT" if self.takes_several else _PLACEHOLDERS.get(self._kind, "TEXT")

    @property
    def default(self) -> str:
        """Empty where there is none to show; the description then says what unset means."""
        default = self.field.default
        if self.field.is_required() or self.field.default_factory:
            return ""
        if default is False or default in (None, "", [], {}):
            return ""
        if isinstance(default, list):
            return " ".join(map(str, default))
        if self._kind is ByteSize:
            return ByteSize(default).human_readable().replace(".0", "")
        return json.dumps(default) if isinstance(default, bool | dict) else str(default)

    @property
    def _kind(self) -> Any:
        annotation = _bare(self.field.annotation)
        return get_origin(annotation) or annotation


@dataclass(frozen=True)
class Section:
    """The options that one settings model gives a command."""

    title: str
    model: type[BaseModel]
    without: tuple[str, ...] = ()
    only: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[Option]:
        for name, field in self.model.model_fields.items():
            if name not in self.without and (name in self.only or not self.only):
                yield Option(field.alias or name, field)


@dataclass(frozen=True)
class Command:
    #: How messages name it.
    title: str
    summary: str
    sections: tuple[Section, ...]
    #: The option that may also be given without its flag.
    positional: str | None = None
    reads_vllm_flags: bool = True

    @property
    def name(self) -> str:
        return self.title.removeprefix("despina ")

    @cached_property
    def options(self) -> dict[str, Option]:
        return {option.name: option for section in self.sections for option in section}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def name_of(spelling: str) -> str:
    return spelling.strip().lstrip("-").lower().replace("-", "_").replace(" ", "_")


def nearest(name: str, names: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(name, list(names), 1, cutoff)), None)


def _bare(annotation: Any) -> Any:
    """A type without `Annotated[...]` and `| None`."""
    if get_origin(annotation) in (Annotated, Union, UnionType):
        return _bare(get_args(annotation)[0])
    return annotation
