"""Writes one llguidance grammar for a whole reply: its think block, then calls or an answer."""

import re
from collections.abc import Callable
from typing import Any

from llguidance.gbnf_to_lark import any_to_lark

from despina.errors import invalid
from despina.protocol.messages import Function
from despina.protocol.options import StructuredOutputs
from despina.text.patterns import ANYTHING, SPACE, lark_regex, lark_text, loosely
from despina.text.thinking import BEFORE_THOUGHT, MAX_NEWLINES_AFTER_THOUGHT, Thinking
from despina.text.tools.argument_grammar import ONE_LINE, ArgumentGrammar, Rules
from despina.text.tools.calls import ToolUse
from despina.text.tools.schemas import parameters_of
from despina.text.tools.syntax import JSON

#: One of the grammars that llguidance takes as a list. The first may name the others, as `@name`.
Part = dict[str, Any]

#: Each token takes longer with each property that could come next, and other replies wait.
MAX_OPTIONAL_PROPERTIES = 1000

_OPTIONS = '%llguidance {"allow_invalid_utf8": true}'

# A model that may write any amount of whitespace sometimes writes nothing else. One that may
# write none, where it is used to a new line, picks a bad token instead.
_MAY_INDENT = {"whitespace_pattern": r" |\n[ \t]{0,32}"}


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
        not_a_thought = f" & ~({lark_regex(BEFORE_THOUGHT)} {lark_text(thinking.start)} {ANYTHING})"
    if tools:
        bodies.append("calls")
        rules += _call_rules(tools, answer is None and not tools.is_required, not_a_thought)
        parts += [
            {"name": f"arguments_{index}"} | arguments_part(function)
            for index, function in enumerate(tools.functions)
            if function.strict
        ]
    if not (tools and tools.is_required):
        if answer:
            header = lark_text(thinking.headers[0]) if thinking and thinking.headers else ""
            bodies.append(f"{header} @answer")
            parts.append({"name": "answer"} | answer_part(answer))
        else:
            bodies.append("TEXT")
            rules.append(f"TEXT: {ANYTHING}{not_a_thought}")
    start = f"({' | '.join(bodies)})"
    if thinking:
        gap = lark_regex(rf"\n{{0,{MAX_NEWLINES_AFTER_THOUGHT}}}")
        start = f"(thought {gap}){'' if thinking.is_open else '?'} {start}"
        rules.append(_thought_rule(thinking, as_rule(thinking.end)))
    return [{"lark_grammar": "\n".join([_OPTIONS, f"start: {start}", *rules])}, *parts]


def answer_part(answer: StructuredOutputs) -> Part:
    if answer.regex is not None:
        return {"lark_grammar": f"start: {lark_regex(answer.regex, ascii_classes='dw')}"}
    if answer.choice is not None:
        return {
            "lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(lark_text, answer.choice))}"
        }
    if answer.grammar is not None:
        try:
            return {"lark_grammar": any_to_lark(answer.grammar)}
        except Exception as error:  # The converter has no error type of its own.
            raise invalid(
                f"The grammar is neither Lark nor GBNF: {str(error)[:300]!r}.", "structured_outputs"
            ) from None
    schema = {"type": "object"} if answer.json_schema is None else answer.json_schema
    return _json_part(schema, _MAY_INDENT, "structured_outputs")


def arguments_part(function: Function) -> Part:
    """For a strict tool. llguidance refuses a schema that it cannot enforce in full."""
    return _json_part(parameters_of(function), ONE_LINE, "tools")


def _json_part(schema: dict[str, Any], options: dict[str, Any], param: str) -> Part:
    """Replaces any options in the schema, which could turn its enforcement off."""
    if (count := _most_optional_properties(schema)) > MAX_OPTIONAL_PROPERTIES:
        raise invalid(
            f"An object in the schema has {count:,} optional properties, and the limit is "
            f"{MAX_OPTIONAL_PROPERTIES:,}. Require some of them, or split the object.",
            param,
        )
    return {"json_schema": schema | {"x-guidance": options}}


def _most_optional_properties(schema: Any) -> int:
    own = 0
    match schema:
        case {"properties": dict(listed), "required": list(required)}:
            own = len(listed) - len(required)
        case {"properties": dict(listed)}:
            own = len(listed)
    inner = (
        schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ()
    )
    return max([own, *map(_most_optional_properties, inner)])


def _call_rules(tools: ToolUse, in_free_text: bool, not_a_thought: str) -> list[str]:
    form = tools.form
    if not in_free_text:
        before = lark_regex(SPACE + "?")
    else:
        before = ANYTHING if tools.follows_text else lark_regex(SPACE + "*")
    rules = []
    openings = []
    for index, (trigger, lead) in enumerate(tools.openings.items()):
        # A lazy rule ends at its first match, and then wins over free text.
        rules.append(f"trigger_{index}[lazy]: ({before} {lark_text(trigger)}){not_a_thought}")
        openings.append(f"trigger_{index} {_loose(lead)}")
    more = f"({_loose(form.joint)} call)*" if form.joint and tools.is_parallel else ""
    calls = []
    shared = Rules()
    for index, function in enumerate(tools.functions):
        arguments = f"@arguments_{index}"
        if not (function.strict and form.arguments is JSON):
            arguments = ArgumentGrammar(function, shared).arguments(form.arguments)
        name = re.escape(form.spell_name(function.name))
        calls.append(f"{lark_regex(name + form.middle_pattern)} {arguments}")
    return [
        f"calls: ({' | '.join(openings)}) call {more} {_loose(form.end)}",
        f"call: {' | '.join(calls)}",
        *rules,
        *shared.lines,
    ]


def _thought_rule(thinking: Thinking, end_rule: str | None) -> str:
    opening = (
        "" if thinking.is_open else f"{lark_regex(BEFORE_THOUGHT)} {lark_text(thinking.start)}"
    )
    if end_rule:
        return f"thought: THOUGHT {end_rule}\nTHOUGHT: {opening} {ANYTHING}"
    return f"thought[lazy]: {opening} {ANYTHING} {lark_text(thinking.end)}"


def _loose(text: str) -> str:
    return lark_regex(loosely(text)) if text else ""
