"""Writes one llguidance grammar for a whole reply: its think block, then calls or an answer."""

import re
from collections.abc import Callable
from typing import Any

from llguidance.gbnf_to_lark import any_to_lark

from despina.errors import invalid
from despina.protocol.messages import Function
from despina.protocol.options import StructuredOutputs
from despina.text.headers import FINAL_PATTERN
from despina.text.patterns import ANYTHING, SPACE, lark_regex, lark_text, loosely, one_of
from despina.text.thinking import BEFORE_THOUGHT, MAX_NEWLINES_AFTER_THOUGHT, Thinking
from despina.text.tools.argument_grammar import ONE_LINE, ArgumentGrammar, Rules
from despina.text.tools.calls import ToolUse
from despina.text.tools.schemas import parameters_of
from despina.text.tools.syntax import JSON

#: One of the grammars that llguidance takes as a list. The first may name the others, as `@name`.
Part = dict[str, Any]

#: Each token takes longer with each property that could come next.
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
    is_json = answer is not None and (answer.json_schema, answer.json_object) != (None, None)
    if tools:
        bodies.append("calls")
        # A space that only a call may follow would decide for the call. JSON may follow one too.
        rules += _call_rules(tools, answer is None or is_json, not_a_thought)
        parts += [
            {"name": f"arguments_{index}"} | arguments_part(function)
            for index, function in enumerate(tools.functions)
            if function.strict
        ]
    if not (tools and tools.is_required):
        if answer:
            before = f"{lark_regex(SPACE)}?" if tools and is_json else ""
            if thinking and thinking.headers:
                before = lark_regex(FINAL_PATTERN)
            bodies.append(f"{before} @answer")
            parts.append({"name": "answer"} | answer_part(answer))
        else:
            bodies.append("TEXT")
            rules.append(f"TEXT: {ANYTHING}{not_a_thought}")
    start = f"({' | '.join(bodies)})"
    if thinking:
        gap = lark_regex(rf"\n{{0,{MAX_NEWLINES_AFTER_THOUGHT}}}")
        start = f"(thought {gap}){'' if thinking.is_open else '?'} {start}"
        rules.append(_thought_rule(thinking, as_rule(thinking.end)))
        if tools and tools.follows_text:
            # A model that calls from inside its thought may never close it.
            start += " | UNCLOSED"
            trigger = lark_regex(one_of(tools.openings))
            rules.append(f"UNCLOSED: {_opening(thinking)} {ANYTHING} {trigger} {ANYTHING}")
    return [{"lark_grammar": "\n".join([_OPTIONS, f"start: {start}", *rules])}, *parts]


def call_opening_grammar(tools: ToolUse) -> list[Part]:
    """Its first tokens are whitespace, and those that begin a call."""
    triggers = one_of(each.lstrip() for each in tools.openings)
    return [{"lark_grammar": f"start: {lark_regex(f'{SPACE}*{triggers}(?s:.*)')}"}]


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


def _call_rules(tools: ToolUse, may_indent: bool, not_a_thought: str) -> list[str]:
    form = tools.form
    if tools.in_free_text:
        before = ANYTHING if tools.follows_text else lark_regex(SPACE + "*")
    else:
        before = lark_regex(SPACE + "?") if may_indent else ""
    rules = []
    openings = []
    for index, (trigger, lead) in enumerate(tools.openings.items()):
        # A lazy rule ends at its first match, and then wins over free text.
        rules.append(f"trigger_{index}[lazy]: ({before} {lark_text(trigger)}){not_a_thought}")
        openings.append(f"trigger_{index} {_loose(lead)}")
    more = f"({_loose(form.list_joint)} call)*" if form.list_joint and tools.is_parallel else ""
    gap = f"{lark_regex(SPACE + '{1,2}')}?"
    rest = gap
    if tools.goes_on:
        rest = "run* TEXT" if tools.follows_text else f"({gap} run)* {gap}"
    calls = []
    shared = Rules()
    for index, function in enumerate(tools.functions):
        arguments = f"@arguments_{index}"
        if not (function.strict and form.arguments is JSON):
            arguments = ArgumentGrammar(function, shared).arguments(form.arguments)
        name = re.escape(form.spell_name(function.name))
        calls.append(f"{lark_regex(name + form.middle_pattern)} {arguments}")
    return [
        f"calls: run {rest}",
        f"run: ({' | '.join(openings)}) call {more} {_loose(form.end.rstrip())}",
        f"call: {' | '.join(calls)}",
        *rules,
        *shared.lines,
    ]


def _thought_rule(thinking: Thinking, end_rule: str | None) -> str:
    opening = _opening(thinking)
    if end_rule:
        return f"thought: THOUGHT {end_rule}\nTHOUGHT: {opening} {ANYTHING}"
    return f"thought[lazy]: {opening} {ANYTHING} {lark_text(thinking.end)}"


def _opening(thinking: Thinking) -> str:
    return "" if thinking.is_open else f"{lark_regex(BEFORE_THOUGHT)} {lark_text(thinking.start)}"


def _loose(text: str) -> str:
    return lark_regex(loosely(text)) if text else ""
