"""The ways in which people write an option's value, as validators for the settings models."""

import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BeforeValidator, ValidationInfo

from despina.errors import quoted

_SCALED = re.compile(r"(\d+(?:\.\d+)?) ?([kmgt])(i?)", re.IGNORECASE)


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def split_words(value: Any) -> Any:
    """Takes a list as people write one: JSON as vLLM has it, or separated by commas."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        value = value[0]
    if not isinstance(value, str):
        return value
    if re.match(r"\s*\[(?![0-9a-f]*:)", value):  # An IPv6 address opens with a bracket too.
        return json.loads(value)
    return [word.strip() for word in value.split(",") if word.strip()]


def any_case(**synonyms: str) -> BeforeValidator:
    """A choice, in upper or lower case, or by one of its other names."""
    return BeforeValidator(
        lambda word: synonyms.get(word.lower(), word.lower()) if isinstance(word, str) else word
    )


def _scaled(value: Any) -> Any:
    if not (found := _SCALED.fullmatch(str(value).strip())):
        return value
    number, unit, binary = found.groups()
    base = 1024 if binary or unit.isupper() else 1000
    return int(float(number) * base ** (1 + "kmgt".index(unit.lower())))


#: As in vLLM, 8k is 8,000 and 8K is 8,192. Kubernetes' 4Gi is binary too.
Scaled = BeforeValidator(_scaled)
ScaledOrAuto = BeforeValidator(lambda value: None if value in ("auto", "-1") else _scaled(value))


def absolute_path(value: Any, folder: Path) -> Any:
    """A path in a config file is looked for in that file's `folder`, then in the working one."""
    if not isinstance(value, str) or not value:
        return value
    path = os.path.expanduser(value)  # noqa: PTH111 (Path's raises on an unknown user)
    beside, here = (os.path.normpath(base / path) for base in (folder, Path.cwd()))
    return here if os.path.lexists(here) and not os.path.lexists(beside) else beside


def _from_user(respell: Callable[[Any, Path], Any]) -> BeforeValidator:
    """Acts only for the command line, which gives each field's folder as the context."""

    def validate(value: Any, info: ValidationInfo) -> Any:
        return respell(value, info.context[info.field_name]) if info.context else value

    return BeforeValidator(validate)


def _path_if_it_exists(value: Any, folder: Path) -> Any:
    path = absolute_path(value, folder)
    return path if isinstance(path, str) and os.path.lexists(path) else value


#: Either a path, or something else, such as a hub id.
MaybePath = _from_user(_path_if_it_exists)


def path_unless(*words: str) -> BeforeValidator:
    return _from_user(lambda text, folder: text if text in words else absolute_path(text, folder))


def _adapters(value: Any, folder: Path) -> dict[str, Any]:
    adapters: dict[str, Any] = {}
    for name, path in _adapter_pairs(value):
        if name in adapters:
            raise ValueError(f"two adapters are named {quoted(str(name))}")
        adapters[name] = absolute_path(path, folder)
    return adapters


def _adapter_pairs(entry: Any) -> Iterator[tuple[str, Any]]:
    match entry:
        case str() if entry.lstrip().startswith(("{", "[")):
            yield from _adapter_pairs(json.loads(entry))
        case str() if pair := re.fullmatch(r"([^=]+)=(.+)", entry):
            yield pair[1], pair[2]
        case {"name": str(name), "path": path}:
            yield name, path
        case dict():
            yield from entry.items()
        case list():
            for item in entry:
                yield from _adapter_pairs(item)
        case _:
            raise ValueError('write each adapter as NAME=FOLDER or {"name": ..., "path": ...}')


#: NAME=FOLDER, vLLM's object with a name and a path, or a table of folders by name.
Adapters = _from_user(_adapters)
