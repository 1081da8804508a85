"""Writes the Lark rules that hold a call's arguments to their schema, in any order and syntax.

llguidance's own compiler writes only JSON, in the schema's order. It still does the numbers and
JSON's strings here.
"""

import json
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from despina.errors import invalid
from despina.protocol.messages import Function
from despina.text.patterns import ANYTHING, lark_regex, lark_text, lark_without, one_of
from despina.text.tools.schemas import FORMATS, Schema, ToolSchema, property_schema
from despina.text.tools.syntax import BARE_KEY, CONTRACTION, JSON, WORDS, Syntax, spellings
from despina.text.trial import SAFE_BYTES

ONE_LINE = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    # Otherwise a model that begins `\u00e9` is made to finish it as a control character.
    "json_allow_general_unicode_escapes": True,
}

#: A rule's parameter has a bit for each of this many keys, which is set once the key is written.
_TRACKED_KEYS = 64
_MAX_NESTING = 50
_MAX_RULES = 20_000
#: Lark writes a counted list out, so longer ones are not counted.
_MAX_COUNTED_ITEMS = 10_000

_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
_MAP_KEYWORDS = ("patternProperties", "minProperties", "maxProperties")

#: Gives the rule that follows a value, from what leads to the next key and what ends the object.
_Continuation = Callable[[str, str], str]


class Rules:
    """The rules of one request's tools. Equal ones are written once."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._count = 0
        self._names: dict[tuple[str, str], str] = {}

    def new_name(self) -> str:
        self._count += 1
        if self._count > _MAX_RULES:
            raise invalid("The tools' schemas are too large. Make them smaller.", "tools")
        return f"r{self._count}"

    def add(self, head: str, alternatives: Iterable[str]) -> None:
        self.lines.append(f"{head}: {' | '.join(alternatives)}")

    def rule(self, body: str, suffix: str = "") -> str:
        if (body, suffix) not in self._names:
            name = self.new_name()
            name = self._names[body, suffix] = name.upper() if suffix == "terminal" else name
            self.add(name + suffix.removeprefix("terminal"), [body])
        return self._names[body, suffix]

    def terminal(self, body: str) -> str:
        return self.rule(body, "terminal")


class ArgumentGrammar:
    """Adds one tool's rules."""

    def __init__(self, function: Function, rules: Rules) -> None:
        self._schema = ToolSchema(function)
        self._is_strict = function.strict
        self._rules = rules
        self._values: dict[tuple[str, Syntax], str] = {}
        self._nesting = 0

    def arguments(self, syntax: Syntax) -> str:
        return f"({' | '.join(self._object(each, syntax) for each in self._schema.parameters())})"

    def _value(self, schema: Any, syntax: Syntax) -> str:
        """A schema that nothing fits is left to the model, or the call could not be finished."""
        alternatives = self._schema.alternatives(schema)
        if self._nesting > _MAX_NESTING:
            self._schema.give_up_on("it is too deep")
            alternatives = []
        return self._either(alternatives or self._schema.alternatives(True), syntax)

    def _either(self, alternatives: list[Schema], syntax: Syntax) -> str:
        key = (json.dumps(alternatives), syntax)
        if key not in self._values:
            # The name comes first, since a schema may refer to itself.
            name = self._values[key] = self._rules.new_name()
            self._nesting += 1
            self._rules.add(name, [self._typed(each, syntax) for each in alternatives])
            self._nesting -= 1
        return self._values[key]

    def _typed(self, schema: Schema, syntax: Syntax) -> str:
        match schema:
            case {"type": "object"}:
                return self._object(schema, syntax.nested)
            case {"type": "array"}:
                return self._array(schema, syntax.nested)
            case {"type": "string", "enum": values}:
                return _any_word(text for value in values for text in syntax.quoted(value))
            case {"type": "string"}:
                return self._string(schema, syntax)
            case {"type": "number" | "integer"} if "enum" not in schema:
                return self._json(schema, _NUMBER_KEYWORDS)
        values = schema.get("enum", [None] if schema["type"] == "null" else [True, False])
        words = list(map(json.dumps, values))
        if syntax is not JSON:
            words += [word for word, meaning in WORDS.items() if meaning in words]
        return _any_word(words)

    def _json(self, schema: Schema, keywords: Iterable[str]) -> str:
        """llguidance's rule for a value of this type, with the keywords that it can enforce."""
        kept = {"type": schema["type"], "x-guidance": ONE_LINE}
        for key in filter(schema.__contains__, keywords):
            if self._may_use(f"%json {json.dumps(kept | {key: schema[key]})}"):
                kept[key] = schema[key]
            else:
                self._schema.give_up_on(key)
        return self._rules.rule(f"%json {json.dumps(kept)}")

    def _may_use(self, rule: str) -> bool:
        """A large rule could harm the process, so only the trial of a whole grammar meets it."""
        return _compiles(rule) if len(rule) < SAFE_BYTES else bool(self._is_strict)

    def _array(self, schema: Schema, syntax: Syntax) -> str:
        firsts, rest = schema.get("prefixItems", []), schema.get("items", True)
        least, most = max(0, schema.get("minItems", 0)), schema.get("maxItems")
        if schema.get("uniqueItems"):
            self._schema.give_up_on("uniqueItems")
        if rest is False:
            most = len(firsts) if most is None else min(most, len(firsts))
        if max(least, most or 0) > _MAX_COUNTED_ITEMS or (most is not None and most < least):
            self._schema.give_up_on("minItems and maxItems")
            least, most = min(least, 1), None
        if most == 0:
            return '"[" "]"'
        comma = _part(syntax.separator)
        items = [self._value(each, syntax) for each in (firsts or [rest])[:most]]
        tail = ""
        if most is None or most > len(items):
            counts = f"{max(0, least - len(items))},{'' if most is None else most - len(items)}"
            tail = f"({comma} {self._value(rest, syntax)}){{{counts}}}"
        for index in reversed(range(len(items))):
            tail = self._rules.rule(f"{comma if index else ''} {items[index]} {tail}")
            tail += "?" if index >= least else ""
        return f'"[" {tail} "]"'

    def _object(self, schema: Schema, syntax: Syntax) -> str:
        if limits := [key for key in _MAP_KEYWORDS if key in schema]:
            if syntax is JSON and "properties" not in schema and '"$ref"' not in json.dumps(schema):
                return self._json(schema, [*limits, "required", "additionalProperties"])
            self._schema.give_up_on(limits[0])
        required = list(dict.fromkeys(schema.get("required", [])))
        listed = list(dict.fromkeys([*required, *schema.get("properties", {})]))
        names = required + [
            name
            for name in listed[len(required) :]
            if self._schema.alternatives(property_schema(schema, name))
        ]
        others = "patternProperties" in schema or schema.get("additionalProperties", True)
        if len(required) > _TRACKED_KEYS:
            self._schema.give_up_on(f"more than {_TRACKED_KEYS} required properties")
        empty = _part(syntax.open, syntax.close)
        if not names and others is False:
            return empty

        members = self._rules.new_name()
        can_end = f"%if is_ones([0:{min(len(required), _TRACKED_KEYS)}])" if required else ""
        can_go_on = ""
        if others is False and len(names) <= _TRACKED_KEYS:
            can_go_on = f"%if not(is_ones([0:{len(names)}]))"

        def then(more: str, last: str) -> str:
            return self._rules.rule(f"{more} {members}::_ {can_go_on} | {last} {can_end}", "::_")

        branches = []
        for index, name in enumerate(names):
            key = lark_regex(one_of(syntax.keys(name)) + one_of(spellings(syntax.after_key)))
            state = f"set_bit({index}) %if bit_clear({index})" if index < _TRACKED_KEYS else "_"
            values = self._member(property_schema(schema, name), syntax, then)
            branches += [f"{key} {value}::{state}" for value in values]
        if others is not False:
            key = self._other_key(listed, syntax)
            branches += [f"{key} {value}::_" for value in self._member(others, syntax, then)]
        self._rules.add(f"{members}::_", branches)
        filled = f"{_part(syntax.open, syntax.before_key)} {members}::0x0"
        return filled if required else f"({filled} | {empty})"

    def _other_key(self, listed: list[str], syntax: Syntax) -> str:
        # A tag's name ends at `>`.
        pattern = BARE_KEY if syntax.quotes else BARE_KEY.replace("<", "<>")
        if not syntax.has_bare_keys:
            pattern = "|".join(rf'{q}([^{q}\\\x00-\x1F]|\\["\\nt])*{q}' for q in syntax.quotes)
        key = lark_regex(pattern)
        if listed:
            key += f" & ~{_any_word(each for name in listed for each in syntax.keys(name))}"
        return self._rules.terminal(f"({key}) {_part(syntax.after_key)}")

    def _member(self, schema: Any, syntax: Syntax, then: _Continuation) -> list[str]:
        """The ways to write a member's value, each up to the name of the rule that follows it."""
        after = then(_any_word(syntax.before_next_key), _any_word(syntax.after_last_value))
        if syntax.quotes:
            return [f"{self._value(schema, syntax)} {after}"]
        alternatives = self._schema.alternatives(schema) or [{"type": "string"}]
        strings = [each for each in alternatives if each["type"] == "string"]
        others = [each for each in alternatives if each["type"] != "string"]
        bodies = [self._string_body(each, syntax.after_value.strip()) for each in strings]
        if None in bodies:
            # Any other value is also a text, and the reader tells them apart.
            return [then(*self._free_text(syntax, each)) for each in {None, syntax.wrapper}]
        ways = []
        if bodies:
            # The lexer never goes back, so a null must not lose to a text that begins like one.
            bodies += [self._typed(each, syntax) for each in others if each["type"] == "null"]
            text = " | ".join(filter(None, bodies))
            ends = (syntax.separator, syntax.before_key), (syntax.close,)
            tails = (f"{lark_text(syntax.after_value)} {_part(*end)}" for end in ends)
            ways.append(then(*(self._rules.rule(f"({text}) {t}", "[lazy]") for t in tails)))
        if others:
            ways.append(f"{self._either(others, syntax.nested)} {after}")
        return ways

    def _free_text(self, syntax: Syntax, wrapper: tuple[str, str] | None) -> list[str]:
        """Lexemes for a string up to the next key, and for one up to the close.

        A string may hold its closing tag, so it ends only with what follows the tag. Neither
        lexeme may begin the other's ending: a model that wants the ending which the schema rules
        out is then stopped at once, and does not write it into the string.
        """
        start, end = wrapper or ("", "")
        followers = (syntax.before_key, syntax.close)
        fork = next(i for i, (a, b) in enumerate(zip(*followers, strict=False), 1) if a != b)
        lexemes = []
        for own, other in (followers, followers[::-1]):
            ending = re.escape(end) + one_of(spellings(syntax.after_value, own))
            beginnings = [syntax.after_value + each for each in spellings(other[:fork])]
            ruled_out = re.escape(end) + one_of(beginnings + spellings(syntax.after_value, other))
            body = f"({lark_text(start)} {ANYTHING} {lark_regex(ending)})"
            body += f" & {lark_without(ruled_out)}"
            if syntax.wrapper and not wrapper:
                body += f" & ~({lark_text(syntax.wrapper[0])} {ANYTHING})"
            lexemes.append(self._rules.rule(body, "[lazy]"))
        return lexemes

    def _string(self, schema: Schema, syntax: Syntax) -> str:
        if syntax is JSON:
            return self._json(schema, _STRING_KEYWORDS)
        ways = []
        for quote in syntax.quotes:
            if syntax.escapes and quote == '"' and not schema.keys().isdisjoint(_STRING_KEYWORDS):
                ways.append(self._json(schema, _STRING_KEYWORDS))  # It knows about escapes.
                continue
            body = self._string_body(schema, quote, *["\\"] * bool(syntax.escapes))
            body = body or _quoted_text(quote, syntax)
            ways.append(self._rules.terminal(f"{lark_text(quote)} ({body}) {lark_text(quote)}"))
        return f"({' | '.join(ways)})"

    def _string_body(self, schema: Schema, *unwritable: str) -> str | None:
        """The text of a string with no escapes. None if the schema allows any."""
        if "enum" in schema:
            return _any_word(schema["enum"])
        patterns = {}
        if schema.get("minLength") or "maxLength" in schema:
            counts = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
            patterns["minLength and maxLength"] = f"(?s:.){{{counts}}}"
        if "pattern" in schema:
            patterns["pattern"] = _as_whole_match(schema["pattern"])
        if "format" in schema:
            patterns[f"the format {schema['format']!r}"] = FORMATS.get(schema["format"], "")
        limits: list[str] = []
        for keyword, pattern in patterns.items():
            if pattern and self._may_use(" & ".join(more := [*limits, lark_regex(pattern, "dw")])):
                limits = more
            else:
                self._schema.give_up_on(keyword)
        return f"({' & '.join([*limits, lark_without(one_of(unwritable))])})" if limits else None


def _quoted_text(quote: str, syntax: Syntax) -> str:
    """What `argument_reader` takes for the inside of a string."""
    followers = one_of(syntax.string_followers)
    if not syntax.escapes:
        return f"{ANYTHING} & {lark_without(re.escape(quote) + followers)}"
    plain = lark_regex(rf"[^{quote}\\]|\\(?s:.)")
    if not syntax.string_followers:
        return f"{plain}*"

    def pair(not_before: str) -> str:
        inside = f"{plain}* & ~({lark_regex(not_before)} {ANYTHING})"
        return f"{lark_text(quote)} ({inside}) {lark_text(quote)}"

    apostrophe = lark_regex(f"[a-zA-Z]{quote}{CONTRACTION}")
    no_letter = lark_regex(rf"[^a-zA-Z{quote}\\]")
    pairs = f"{no_letter} {pair(followers)} | {pair(f'{followers}|{CONTRACTION}')}"
    return f"({plain} | {apostrophe} | {pairs})*"


def _as_whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere in the string, and a lexeme must match all of it."""
    branches, depth = [""], 0
    for piece in re.findall(r"\\.|\[(?:\\.|[^\]\\])*\]|.", pattern, re.DOTALL):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append("")
        else:
            branches[-1] += piece
    wholes = []
    for branch in branches:
        branch = branch[1:] if branch.startswith("^") else f"(?s:.*){branch}"
        is_anchored = branch.endswith("$") and not branch.endswith("\\$")
        wholes.append(branch[:-1] if is_anchored else f"{branch}(?s:.*)")
    return f"(?:{'|'.join(wholes)})"


@lru_cache(4096)
def _compiles(rule: str) -> bool:
    body = rule if rule.startswith("%json") else f"TEXT\nTEXT: {rule}"
    return not LLMatcher.validate_grammar(f"start: {body}")


def _any_word(words: Iterable[str]) -> str:
    return lark_regex(one_of(dict.fromkeys(words)))


def _part(*parts: str) -> str:
    return _any_word(spellings(*parts))
