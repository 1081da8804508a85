"""An option is a field of a settings model. Its flag, variable and config key derive from it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ByteSize
from pydantic.fields import FieldInfo

from despina.cli.values import flag_of

VARIABLE_PREFIX = "DESPINA_"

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
        return self._kind is Path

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

    def __iter__(self) -> Iterator[Option]:
        for name, field in self.model.model_fields.items():
            if name not in self.without:
                yield Option(field.alias or name, field)


def options_of(*sections: Section) -> dict[str, Option]:
    return {option.name: option for section in sections for option in section}


def _bare(annotation: Any) -> Any:
    """A type without `Annotated[...]` and `| None`."""
    if get_origin(annotation) in (Annotated, Union, UnionType):
        return _bare(get_args(annotation)[0])
    return annotation
