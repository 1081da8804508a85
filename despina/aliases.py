"""A field that is given under several of its names. Pydantic reads one, and takes the others for
unknown fields."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from pydantic import AliasChoices, BaseModel


@cache
def names_by_field(model: type[BaseModel]) -> dict[str, tuple[str, ...]]:
    """Only the fields that have several names, each with the usual one first."""
    found = {}
    for name, field in model.model_fields.items():
        alias = field.validation_alias
        aliases = alias.choices if isinstance(alias, AliasChoices) else [alias or name]
        if len(names := tuple(dict.fromkeys([*map(str, aliases), name]))) > 1:
            found[name] = names
    return found


def merge_aliases(model: type[BaseModel], fields: Mapping[str, Any]) -> dict[str, Any]:
    """`fields`, with each under only the first of the names that it was given by."""
    merged = dict(fields)
    for names in names_by_field(model).values():
        if len(given := [name for name in names if name in fields]) > 1:
            merged[given[0]] = agreed_value({name: merged.pop(name) for name in given})
    return merged


def agreed_value(values_by_name: Mapping[str, Any]) -> Any:
    """Some clients send every name, and leave the ones that they do not mean null or empty."""
    meant = {name: value for name, value in values_by_name.items() if value not in (None, "")}
    (first, value), *others = (meant or values_by_name).items()
    for other, rival in others if meant else ():
        if rival != value:
            raise ValueError(
                f"'{first}' and '{other}' are two names for one field, but their values differ. "
                "Send only one of them"
            )
    return value
