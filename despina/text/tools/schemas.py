"""Reads a tool's JSON schema as plain alternatives, each with one type and no references."""

from typing import Any
from urllib.parse import unquote

from despina.errors import invalid, quoted
from despina.protocol.messages import Function

Schema = dict[str, Any]

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")

_MAX_DEPTH = 100

_COMBINATORS = frozenset({"$ref", "allOf", "anyOf", "oneOf", "patternProperties"})
#: The keywords that limit values, with what each must hold. Any other is only a remark.
_KEYWORDS: dict[str, type | tuple[type, ...]] = {
    "type": list,
    "enum": list,
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), (int, float)),
    "multipleOf": (int, float),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), int),
    **dict.fromkeys(("minProperties", "maxProperties"), int),
    **dict.fromkeys(("pattern", "format"), str),
    **dict.fromkeys(("items", "additionalProperties"), (dict, bool)),
    **dict.fromkeys(("properties", "patternProperties"), dict),
    **dict.fromkeys(("prefixItems", "required"), list),
}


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


class ToolSchema:
    """What makes no sense in it is left out, unless the tool is strict."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._root = parameters_of(function)
        # Choices within choices multiply, so the work is kept in proportion to the schema's size.
        self._steps_left = 1000 + len(str(self._root))

    def give_up_on(self, part: str) -> None:
        """Leaves a part to the model, which a strict tool does not allow."""
        if self._function.strict:
            raise invalid(
                f"The schema of {quoted(self._function.name)} cannot be enforced in this model's "
                f"tool format: {part}. Change that, or leave out strict.",
                "tools",
            )

    def parameters(self) -> list[Schema]:
        objects = [each for each in self.alternatives(self._root) if each["type"] == "object"]
        return objects or [{"type": "object"}]

    def argument_types(self, name: str) -> set[str]:
        schemas = (property_schema(each, name) for each in self.parameters())
        return {each["type"] for schema in schemas for each in self.alternatives(schema)}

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
        target: Any = self._root if start == "#" else None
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
