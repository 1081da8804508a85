"""What can be wrong with a model's config.json, and how that is said."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, ValidationError

from despina.errors import SetupError, quoted

Config = Mapping[str, Any]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]

#: JSON has no infinity, so Transformers 5 writes `{"__float__": "Infinity"}`.
_Bound = Annotated[
    float, BeforeValidator(lambda x: x.get("__float__") if isinstance(x, dict) else x), Field(ge=0)
]


class Limits(NamedTuple):
    low: _Bound = 0
    high: _Bound = math.inf


class ConfigError(Exception):
    """Its message continues a sentence that begins with the model's name."""


class Unsupported(ConfigError):
    def __init__(self, key: str, value: object) -> None:
        super().__init__(
            f"sets {quoted(key)} to {quoted(json.dumps(value))} in its config, which Despina does "
            "not implement for this family. Choose another model."
        )


class InvalidConfig(ConfigError):
    def __init__(self, problem: str) -> None:
        super().__init__(
            f"has an invalid config ({problem}). Restore the original, or correct it with "
            "--hf-overrides."
        )


@contextmanager
def explained_config_errors(origin: str) -> Iterator[None]:
    """`origin` names the model."""
    try:
        yield
    except ValidationError as error:
        raise SetupError(f"{origin} {_translate(error)}") from error
    except ConfigError as error:
        raise SetupError(f"{origin} {error}") from error


def _translate(error: ValidationError) -> ConfigError:
    problem = error.errors()[0]
    key = ".".join(part for part in problem["loc"] if isinstance(part, str))
    if problem["type"] in ("literal_error", "extra_forbidden", "none_required"):
        return Unsupported(key, problem["input"])
    return InvalidConfig(f"{key}: {problem['msg']}")
