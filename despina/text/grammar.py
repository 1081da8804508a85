"""Writes one llguidance grammar for a whole reply: its think block, then calls or an answer."""

import json
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from despina.errors import invalid, quoted
from despina.protocol.messages import Function
from despina.protocol.options import StructuredOutputs
from despina.text.thinking import BEFORE_THOUGHT, MAX_NEWLINES_AFTER_THOUGHT, Thinking
from despina.text.tools.calls import ToolUse
from despina.text.tools.formats import SPACE, loosely, spell_name

#: One of the grammars that llguidance takes as a list. The first may name the others, as `@name`.
Part = dict[str, Any]

# Free text need not be valid UTF-8: a budget may end a thought in the middle of a character.
# The byte FF is how llguidance marks a special token.
_OPTIONS = '%llguidance {"allow_invalid_utf8": true}'
_ANYTHING = r"/(?-u:[\x00-\xFE]*)/"

# A model that may write any amount of whitespace sometimes writes nothing else. One that may
# write none, where it is used to a new line, picks a bad token instead.
_MAY_INDENT = {"whitespace_pattern": r" |\n[ \t]{0,32}"}
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

_COMBINATORS = frozenset({"$ref", "allOf", "anyOf", "oneOf", "patternProperties"})


def reply_grammar(
    answer: StructuredOutputs | None,
    tools: ToolUse | None,
    thinking: Thinking | None,
    as_rule: Callable[[str], str | None],
) -> list[Part]:
    """`as_rule` gives the rule for a marker that needs special tokens, and None for plain text."""
    rules: list[str] = []
    parts: list[Part] = []
    bodies = []
    # Free text must not swallow a think block, or a call could begin inside one.
    not_a_thought = ""
    if thinking and not thinking.is_open:
        not_a_thought = f" & ~({_regex(BEFORE_THOUGHT)} {_text(thinking.start)} {_ANYTHING})"
    if tools:
        bodies.append("calls")
        rules += _call_rules(tools, answer is None and not tools.is_required, not_a_thought)
        parts += [
            {"name": f"arguments_{index}"} | arguments_part(function, tools.is_required)
            for index, function in enumerate(tools.functions)
        ]
    if not (tools and tools.is_required):
        if answer:
            bodies.append("@answer")
            parts.append({"name": "answer"} | answer_part(answer))
        else:
            bodies.append("TEXT")
            rules.append(f"TEXT: {_ANYTHING}{not_a_thought}")
    start = f"({' | '.join(bodies)})"
    if thinking:
        gap = _regex(rf"\n{{0,{MAX_NEWLINES_AFTER_THOUGHT}}}")
        start = f"(thought {gap}){'' if thinking.is_open else '?'} {start}"
        rules.append(_thought_rule(thinking, as_rule(thinking.end)))
    return [{"lark_grammar": "\n".join([_OPTIONS, f"start: {start}", *rules])}, *parts]


def answer_part(answer: StructuredOutputs) -> Part:
    if answer.regex is not None:
        return {"lark_grammar": f"start: {_regex(answer.regex, ascii_classes='dw')}"}
    if answer.choice is not None:
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(_text, answer.choice))}"}
    if answer.grammar is not None:
        try:
            return {"lark_grammar": any_to_lark(answer.grammar)}
        except Exception as error:  # The converter has no error type of its own.
            raise invalid(
                f"The grammar is neither Lark nor GBNF: {str(error)[:300]!r}.", "structured_outputs"
            ) from None
    schema = {"type": "object"} if answer.json_schema is None else answer.json_schema
    return _json_part(schema, _MAY_INDENT)


def arguments_part(function: Function, is_required: bool) -> Part:
    schema = {"properties": {}} if not function.parameters else dict(function.parameters)
    kinds = schema.get("type", "object")
    if "object" not in (kinds if isinstance(kinds, list) else [kinds]):
        raise invalid(f"The parameters of {quoted(function.name)} must be an object.", "tools")
    schema["type"] = "object"
    if "properties" in schema and _COMBINATORS.isdisjoint(schema) and _lists_required(schema):
        # JSON Schema allows unlisted names by default, but no function expects them.
        schema.setdefault("additionalProperties", False)
    is_lenient = not (is_required or function.strict)
    return _json_part(schema, _ONE_LINE | {"lenient": is_lenient, "coerce_one_of": is_lenient})


def _lists_required(schema: dict[str, Any]) -> bool:
    match schema["properties"], schema.get("required", []):
        case dict(listed), list(required):
            return all(isinstance(name, str) and name in listed for name in required)
    return False


def _json_part(schema: dict[str, Any], options: dict[str, Any]) -> Part:
    """Replaces any options in the schema, which could turn its enforcement off."""
    return {"json_schema": schema | {"x-guidance": options}}


def _call_rules(tools: ToolUse, in_free_text: bool, not_a_thought: str) -> list[str]:
    form = tools.form
    if not in_free_text:
        before = _regex(SPACE + "?")
    else:
        before = _ANYTHING if tools.follows_text else _regex(SPACE + "*")
    rules = []
    openings = []
    for index, (trigger, lead) in enumerate(tools.openings.items()):
        # A lazy rule ends at its first match, and then wins over free text.
        rules.append(f"trigger_{index}[lazy]: ({before} {_text(trigger)}){not_a_thought}")
        openings.append(f"trigger_{index} {_loose(lead)}")
    more = f"({_loose(form.joint)} call)*" if form.joint and tools.is_parallel else ""
    calls = [
        f"{_text(spell_name(function.name))} {_loose(form.middle)} @arguments_{index}"
        for index, function in enumerate(tools.functions)
    ]
    return [
        f"calls: ({' | '.join(openings)}) call {more} {_loose(form.end)}",
        f"call: {' | '.join(calls)}",
        *rules,
    ]


def _thought_rule(thinking: Thinking, end_rule: str | None) -> str:
    opening = "" if thinking.is_open else f"{_regex(BEFORE_THOUGHT)} {_text(thinking.start)}"
    if end_rule:
        return f"thought: THOUGHT {end_rule}\nTHOUGHT: {opening} {_ANYTHING}"
    return f"thought[lazy]: {opening} {_ANYTHING} {_text(thinking.end)}"


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _regex(pattern: str, ascii_classes: str = "") -> str:
    return f"/{regex_to_lark(pattern, ascii_classes)}/" if pattern else '""'


def _loose(text: str) -> str:
    return _regex(loosely(text)) if text else ""
