"""Reads a JSON schema as plain alternatives, each with one type and no references."""

import operator
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from pydantic_core import SchemaError, SchemaValidator, core_schema

from despina.errors import RequestError, invalid, quoted
from despina.protocol.messages import Function

Schema = dict[str, Any]

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")

#: Our keyword for an array that `text.sets` keeps unique. That many of its first items differ.
SET = "x-despina-set"

_MAX_DEPTH = 100

_COMBINATORS = frozenset({"$ref", "allOf", "anyOf", "oneOf", "patternProperties"})
#: The keywords that limit values, with what each must hold. Any other is only a remark.
_KEYWORDS: dict[str, type | tuple[type, ...]] = {
    "type": list,
    "enum": list,
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), (int, float)),
    "multipleOf": (int, float),
    SET: int,
    "uniqueItems": bool,
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), int),
    **dict.fromkeys(("minProperties", "maxProperties"), int),
    **dict.fromkeys(("pattern", "format"), str),
    **dict.fromkeys(("items", "additionalProperties"), (dict, bool)),
    **dict.fromkeys(("properties", "patternProperties"), dict),
    **dict.fromkeys(("prefixItems", "required"), list),
}
_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@[a-zA-Z0-9-]+(\.[a-zA-Z0-9-]+)+",
}
_NUMBER_TESTS: dict[str, Callable[[Any, Any], Any]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, unit: unit and value % unit == 0,
}
_SIZES = {"string": "Length", "array": "Items", "object": "Properties"}


def parameters_of(function: Function) -> Schema:
    schema = dict(function.parameters or {"properties": {}})
    kinds = schema.get("type", "object")
    if function.strict and "object" not in (kinds if isinstance(kinds, list) else [kinds]):
        raise invalid(f"The parameters of {quoted(function.name)} must be an object.", "tools")
    schema["type"] = "object"
    if "properties" in schema and _COMBINATORS.isdisjoint(schema) and _lists_required(schema):
        # JSON Schema allows unlisted names by default, but no function expects them.
        schema.setdefault("additionalProperties", False)
    return schema


def _lists_required(schema: Schema) -> bool:
    match schema["properties"], schema.get("required", []):
        case dict(listed), list(required):
            return all(isinstance(name, str) and name in listed for name in required)
    return False


class SchemaReader:
    """What makes no sense in the schema is left out, unless a subclass refuses that."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        # Choices within choices multiply, so the work is kept in proportion to the schema's size.
        self._steps_left = 1000 + len(str(root))

    def give_up_on(self, part: str) -> None:
        """Leaves a part to the model."""

    def alternatives(self, schema: Any) -> list[Schema]:
        """Empty if no value fits. An `enum` that is left holds only scalars of its type."""
        return [typed for flat in self._flatten(schema, 0) for typed in _by_type(flat)]

    def _flatten(self, schema: Any, depth: int) -> list[Schema]:
        if not isinstance(schema, dict):
            return [] if schema is False else [{}]
        result = [_own_keywords(schema)]
        # Each group is a choice, and a value must fit one schema of every group.
        groups = [schema[key] for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list)]
        if isinstance(schema.get("allOf"), list):
            groups += [[member] for member in schema["allOf"]]
        if "$ref" in schema:
            groups.append([self._resolve(schema["$ref"])])
        for group in filter(None, groups):
            if not self._can_afford(len(group), depth):
                return result
            branches = [flat for member in group for flat in self._flatten(member, depth + 1)]
            if not self._can_afford(len(result) * len(branches), depth):
                return result
            result = [self._merge(first, second) for first in result for second in branches]
        return result

    def _can_afford(self, num_steps: int, depth: int) -> bool:
        self._steps_left -= num_steps
        if self._steps_left < 0 or depth > _MAX_DEPTH:
            self.give_up_on("it is too deep or has too many branches")
            return False
        return True

    def _resolve(self, reference: Any) -> Any:
        start, *path = unquote(str(reference)).split("/")
        target: Any = self.root if start == "#" else None
        for step in path:
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            name = step.replace("~1", "/").replace("~0", "~")
            target = target.get(name) if isinstance(target, dict) else None
        if target is None:
            self.give_up_on(f"the $ref {quoted(str(reference))}")
        return target

    def _merge(self, first: Schema, second: Schema) -> Schema:
        merged = second | first
        for key in first.keys() & second.keys():
            ours, theirs = first[key], second[key]
            if ours == theirs:
                continue
            if key in ("type", "enum"):
                merged[key] = [each for each in ours if each in theirs]
            elif key == "required":
                merged[key] = ours + theirs
            elif key == "properties":
                both = {
                    name: {"allOf": [ours[name], theirs[name]]} for name in ours.keys() & theirs
                }
                merged[key] = ours | theirs | both
            else:
                self.give_up_on(f"two values for {key}")
        return merged


class AnswerSchema(SchemaReader):
    def give_up_on(self, part: str) -> None:
        raise invalid(f"The output format cannot be enforced: {part}.", "structured_outputs")


class ToolSchema(SchemaReader):
    def __init__(self, function: Function) -> None:
        super().__init__(parameters_of(function))
        self._function = function

    def give_up_on(self, part: str) -> None:
        if self._function.strict:
            raise invalid(
                f"The schema of {quoted(self._function.name)} cannot be enforced in this model's "
                f"tool format: {part}. Change that, or leave out strict.",
                "tools",
            )

    def parameters(self) -> list[Schema]:
        objects = [each for each in self.alternatives(self.root) if each["type"] == "object"]
        return objects or [{"type": "object"}]

    def argument_types(self, name: str) -> set[str]:
        schemas = (property_schema(each, name) for each in self.parameters())
        return {each["type"] for schema in schemas for each in self.alternatives(schema)}

    def fits(self, arguments: Schema) -> bool:
        """For a strict tool. False also if that is too much work to tell."""
        try:
            return self._fits(arguments, self.root)
        except (RequestError, SchemaError, RecursionError):
            return False

    def _fits(self, value: Any, schema: Any) -> bool:
        return any(self._fits_typed(value, each) for each in self.alternatives(schema))

    def _fits_typed(self, value: Any, schema: Schema) -> bool:
        kind = _type_of(value)
        if schema["type"] not in (kind, "number" if kind == "integer" else kind):
            return False
        if value not in schema.get("enum", [value]):
            return False
        if unit := _SIZES.get(kind):
            size = len(value)
            if not schema.get(f"min{unit}", 0) <= size <= schema.get(f"max{unit}", size):
                return False
        match kind:
            case "number" | "integer":
                tests = _NUMBER_TESTS.items()
                return all(test(value, schema[key]) for key, test in tests if key in schema)
            case "string":
                patterns = [schema.get("pattern", "")]
                if "format" in schema:
                    patterns.append(f"^(?:{FORMATS.get(schema['format'], '')})$")
                return all(_is_found(each, value) for each in patterns if each)
            case "array":
                firsts = schema.get("prefixItems", [])
                schemas = firsts + [schema.get("items", True)] * len(value)
                return all(map(self._fits, value, schemas))
            case "object":
                if "patternProperties" in schema or set(schema.get("required", [])) - value.keys():
                    return False
                return all(self._fits(value[key], property_schema(schema, key)) for key in value)
        return True


def _is_found(pattern: str, text: str) -> bool:
    """By Rust's engine, which takes linear time whatever the pattern."""
    return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python(text)


def property_schema(schema: Schema, name: str) -> Any:
    return schema.get("properties", {}).get(name, schema.get("additionalProperties", True))


def _own_keywords(schema: Schema) -> Schema:
    own = dict(schema)
    if "const" in own:
        own["enum"] = [own["const"]]
    if "type" in own:
        kinds = own["type"] if isinstance(own["type"], list) else [own["type"]]
        is_known = kinds and all(kind in TYPES for kind in kinds)
        own["type"] = [*kinds, *["integer"] * ("number" in kinds)] if is_known else None
    if isinstance(own.get("items"), list):  # As drafts before 2020 have it.
        own |= {"prefixItems": own["items"], "items": own.get("additionalItems")}
    if isinstance(own.get("required"), list):
        own["required"] = [name for name in own["required"] if isinstance(name, str)]
    return {key: value for key, value in own.items() if isinstance(value, _KEYWORDS.get(key, ()))}


def _by_type(schema: Schema) -> list[Schema]:
    kinds = schema.get("type", TYPES)
    if "enum" not in schema:
        covered = "integer" if "number" in kinds else None
        return [schema | {"type": kind} for kind in dict.fromkeys(kinds) if kind != covered]
    values = [each for each in schema["enum"] if _type_of(each) in kinds] or schema["enum"]
    scalars: dict[str, list[Any]] = {}
    containers = []
    for value in values:
        if isinstance(value, list):
            items = [{"const": item} for item in value]
            size = {"minItems": len(value), "maxItems": len(value)}
            containers.append({"type": "array", "prefixItems": items, **size})
        elif isinstance(value, dict):
            properties = {name: {"const": item} for name, item in value.items()}
            names = {"required": list(value), "additionalProperties": False}
            containers.append({"type": "object", "properties": properties, **names})
        else:
            scalars.setdefault(_type_of(value), []).append(value)
    return [*({"type": kind, "enum": each} for kind, each in scalars.items()), *containers]


def _type_of(value: Any) -> str:
    kinds = (str, float, int, bool, type(None), list, dict)
    return TYPES[kinds.index(type(value))]
