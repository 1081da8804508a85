"""Options' values as the user gave them, each with where it came from."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from despina.errors import RequestError

Settings = TypeVar("Settings", bound=BaseModel)


class UsageError(Exception):
    """The command was written wrongly. Shown as one line, with exit status 2."""


@dataclass(frozen=True)
class Given:
    value: Any
    #: How a message names it: `--port`, `DESPINA_PORT` or `'port' in despina.yaml`.
    origin: str
    #: The folder of the file that it came from, if any.
    folder: Path | None = None


#: By option name, with underscores.
Values = dict[str, Given]


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def name_of(spelling: str) -> str:
    return spelling.strip().lstrip("-").lower().replace("-", "_").replace(" ", "_")


def nearest(name: str, names: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(name, list(names), 1, cutoff)), None)


def validate(model: type[Settings], values: Values) -> Settings:
    """Builds `model` from the values that it has fields for. No message repeats a value."""
    names = (field.alias or name for name, field in model.model_fields.items())
    fields = {name: values[name].value for name in names if name in values}
    try:
        return model.model_validate(fields)
    except RequestError as error:
        raise UsageError(error.message) from error
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ").rstrip(".")
        if not problem["loc"]:
            raise UsageError(f"{message[0].upper()}{message[1:]}.") from error
        name = str(problem["loc"][0])
        if name not in values:
            raise UsageError(f"{flag_of(name)} is required.") from error
        raise UsageError(f"Invalid {values[name].origin}: {message}.") from error
