"""`uniqueItems`, which no grammar can hold: an item that repeats is left out of the JSON instead.

That leaves the same set, but a shorter array. So where `minItems` is above 1, the grammar must
make that many items differ, which it can do only for an enum.
"""

import json
import math
import re
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any

from despina.text.tools.schemas import SET, Schema, SchemaReader

#: How many of its enums' values one schema may have written out.
_MAX_VALUES = 10_000
_MAX_BEGINNINGS = 500
#: A model that only repeats itself is stopped after this many times an enum's size.
_ITEMS_FOR_EACH_VALUE = 2
#: After this many repeats in a row, a model has nothing more to add to a set.
_MAX_REPEATS = 3

_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_PIECE = re.compile(r'[\\"\[\]{},:]|[^\\"\[\]{},:]+')


def with_sets_marked(root: Schema) -> Schema:
    """`SET` takes the place of each `uniqueItems` that can be held. Any other stays."""
    if "uniqueItems" not in repr(root):
        return root
    marker = _Marker(SchemaReader(root))

    def marked(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return list(map(marked, schema)) if isinstance(schema, list) else schema
        result = dict(schema)
        for key, value in schema.items():
            if key in _SCHEMAS:
                result[key] = marked(value)
            elif key in _MAPS_OF_SCHEMAS and isinstance(value, dict):
                result[key] = {name: marked(each) for name, each in value.items()}
        if result.get("uniqueItems") is False:
            del result["uniqueItems"]
        return marker.as_set(result) if result.get("uniqueItems") is True else result

    return dict(marked(root))


class _Marker:
    def __init__(self, reader: SchemaReader) -> None:
        self._reader = reader
        self._values_left = _MAX_VALUES

    def as_set(self, array: Schema) -> Schema:
        least, items = array.get("minItems", 0), array.get("items", True)
        if "prefixItems" in array or isinstance(items, list) or not isinstance(least, int):
            return array  # An item's place counts, so none can be left out.
        result = {key: value for key, value in array.items() if key != "uniqueItems"}
        if values := self._enum_of(items):
            result.setdefault("maxItems", _ITEMS_FOR_EACH_VALUE * len(values))
        if least > 1:
            count = math.perm(len(values), least) if least <= len(values) else 0
            if "anyOf" in array or not 0 < count <= _MAX_BEGINNINGS:
                return array
            self._values_left -= count * least
            runs = ([{"const": each} for each in run] for run in permutations(values, least))
            result["anyOf"] = [{"prefixItems": run} for run in runs]
        return result | {SET: max(least, 1)}

    def _enum_of(self, items: Any) -> list[Any]:
        """Empty if the items are not from a list."""
        kinds = self._reader.alternatives(items) if self._values_left > 0 else []
        values = [value for each in kinds for value in each.get("enum", [])]
        self._values_left -= len(values)
        is_enum = all("enum" in each for each in kinds)
        return list({_identity(value): value for value in values}.values()) if is_enum else []


@dataclass(eq=False)
class SetMap:
    """Where the sets are in a value, and in those inside it."""

    is_set: bool = False
    items: "SetMap | None" = None
    properties: "dict[str, SetMap]" = field(default_factory=dict)
    other_properties: "SetMap | None" = None


def find_sets(reader: SchemaReader) -> SetMap | None:
    """None if the schema, which `with_sets_marked` gave, has none."""
    if SET not in repr(reader.root):
        return None
    known: dict[str, SetMap] = {}
    waiting: list[tuple[SetMap, list[Schema]]] = []

    def map_of(schemas: list[Any]) -> SetMap:
        if (key := json.dumps(schemas)) not in known:
            known[key] = SetMap()
            distinct = {json.dumps(one): one for s in schemas for one in reader.alternatives(s)}
            waiting.append((known[key], list(distinct.values())))
        return known[key]

    root = map_of([reader.root])
    while waiting:
        place, kinds = waiting.pop()
        arrays = [each for each in kinds if each["type"] == "array"]
        objects = [each for each in kinds if each["type"] == "object"]
        place.is_set = all(each.get(SET, 0) >= max(1, each.get("minItems", 0)) for each in arrays)
        place.is_set &= bool(arrays)
        if not place.is_set and any(SET in each for each in arrays):
            reader.give_up_on("uniqueItems holds for only some of the arrays in one place")
        items = [each["items"] for each in arrays if "items" in each]
        place.items = map_of(items + [s for each in arrays for s in each.get("prefixItems", [])])
        patterned = [s for each in objects for s in each.get("patternProperties", {}).values()]
        others = [each.get("additionalProperties") for each in objects]
        place.other_properties = map_of(patterned + [s for s in others if isinstance(s, dict)])
        listed: dict[str, list[Any]] = {}
        for each in objects:
            for name, schema in each.get("properties", {}).items():
                listed.setdefault(name, []).append(schema)
        place.properties = {name: map_of(schemas) for name, schemas in listed.items()}
    return root


@dataclass
class _Container:
    """An array or object that is open."""

    place: SetMap
    is_array: bool
    #: What has come since its last comma, or its opening. A set holds that back.
    member: str = ""
    key: str = ""
    seen: set[str] = field(default_factory=set)
    num_repeats: int = 0

    @property
    def is_set(self) -> bool:
        return self.is_array and self.place.is_set

    @property
    def inner_place(self) -> SetMap:
        if self.is_array:
            return self.place.items or SetMap()
        return self.place.properties.get(self.key) or self.place.other_properties or SetMap()


class RepeatFilter:
    """Passes well-formed JSON on as it arrives, without the items that repeat in a set."""

    def __init__(self, root: SetMap) -> None:
        self._root = root
        self._open: list[_Container] = []
        self._output = ""
        #: The latest string, with its quotes.
        self._string = ""
        self._in_string = self._is_escaped = False

    @property
    def is_looping(self) -> bool:
        """Whether the model is in a set to which it only adds repeats."""
        return bool(self._open) and self._open[-1].num_repeats >= _MAX_REPEATS

    def push(self, text: str) -> str:
        for piece in _PIECE.findall(text):
            if self._in_string:
                self._string += piece
                self._in_string = piece != '"' or self._is_escaped
                self._is_escaped = piece == "\\" and not self._is_escaped
                self._write(piece)
            else:
                self._read_structure(piece)
        output, self._output = self._output, ""
        return output

    def flush(self) -> str:
        """What was held back of JSON that is cut short."""
        opened, self._open = self._open, []
        return "".join(each.member for each in opened)

    def _read_structure(self, piece: str) -> None:
        inner = self._open[-1] if self._open else None
        if inner and piece in ",]}":
            self._end_member(inner, is_last=piece != ",")
        self._write(piece)
        if piece == '"':
            self._string, self._in_string = piece, True
        elif piece == ":" and inner:
            inner.key = json.loads(self._string)
        elif piece in "[{":
            self._open.append(_Container(inner.inner_place if inner else self._root, piece == "["))

    def _end_member(self, inner: _Container, is_last: bool) -> None:
        member, inner.member = inner.member, ""
        self._open.pop()
        if item := member.removeprefix(",").strip():
            identity = _identity(json.loads(item))
            inner.num_repeats = inner.num_repeats + 1 if identity in inner.seen else 0
            if inner.num_repeats:
                member = member[len(member.rstrip()) :]
            inner.seen.add(identity)
        self._write(member)
        if not is_last:
            self._open.append(inner)

    def _write(self, text: str) -> None:
        if holder := next((each for each in reversed(self._open) if each.is_set), None):
            holder.member += text
        else:
            self._output += text


def _identity(value: Any) -> str:
    """Equal for values that JSON Schema takes as equal, such as 1 and 1.0."""
    whole = json.loads(
        json.dumps(value), parse_float=lambda text: int(n) if (n := float(text)).is_integer() else n
    )
    return json.dumps(whole, sort_keys=True)
