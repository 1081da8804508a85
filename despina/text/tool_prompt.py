"""Tools for a model whose template knows none: they are described, and used, in plain messages.

A small model follows examples far better than instructions, and the last example most of all.
So a few made-up exchanges come first: some that need no tool, and then calls to the real tools.
"""

import json
from itertools import groupby
from typing import Any

from despina.text.conversation import Turn, join_paragraphs, num_system_turns, system_turn
from despina.text.formats import ToolFormat

_INSTRUCTIONS = """\
You are a helpful assistant with these tools:
{tools}

When a tool can help with the request, reply only with a call, like this:
{call}
Otherwise answer directly. The conversation begins with a few examples."""

# Without this, small models call the same tool again and again.
_AFTER_RESULTS = "Answer my question from this result, in plain words."

_PLAIN_EXAMPLES = (
    ("What is the largest planet?", "Jupiter is the largest planet."),
    ("Who painted the Mona Lisa?", "Leonardo da Vinci painted it."),
    ("Hello!", "Hello! How can I help?"),
)
_MAX_CALL_EXAMPLES = 3
_MAX_EXAMPLE_CHARS = 200
_SAMPLE_VALUES = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


def with_tool_prompt(
    turns: list[Turn], tools: list[dict[str, Any]], form: ToolFormat
) -> list[Turn]:
    """The conversation with no `tool` role and no `tool_calls` left in it."""
    plain: list[Turn] = []
    for are_results, group in groupby(turns, key=lambda turn: turn["role"] == "tool"):
        run = list(group)
        plain += [_results_turn(run)] if are_results else [_plain(turn, form) for turn in run]
    if not tools:
        return plain
    functions = [tool["function"] for tool in tools]
    instructions = _INSTRUCTIONS.format(
        tools="\n".join(json.dumps(function, ensure_ascii=False) for function in functions),
        call=form.write([("tool_name", {"argument": "value"})]),
    )
    start = num_system_turns(plain)
    return [*plain[:start], system_turn(instructions), *_examples(functions, form), *plain[start:]]


def _examples(functions: list[dict[str, Any]], form: ToolFormat) -> list[Turn]:
    exchanges = list(_PLAIN_EXAMPLES)
    for function in functions[:_MAX_CALL_EXAMPLES]:
        request = function.get("description") or f"Use {function['name']}."
        call = form.write([(function["name"], _sample_arguments(function.get("parameters", {})))])
        exchanges.append((request.strip().partition("\n")[0][:_MAX_EXAMPLE_CHARS], call))
    return [
        {"role": role, "content": content}
        for exchange in exchanges
        for role, content in zip(("user", "assistant"), exchange, strict=True)
    ]


def _sample_arguments(schema: dict[str, Any]) -> dict[str, Any]:
    properties = schema.get("properties")
    if not isinstance(properties, dict):
        return {}
    return {name: _sample_value(each) for name, each in properties.items()}


def _sample_value(schema: Any) -> Any:
    match schema:
        case {"enum": [first, *_]}:
            return first
        case {"type": str(kind)} if kind in _SAMPLE_VALUES:
            return _SAMPLE_VALUES[kind]
    return "..."


def _plain(turn: Turn, form: ToolFormat) -> Turn:
    if "tool_calls" not in turn:
        return turn
    functions = [call["function"] for call in turn["tool_calls"]]
    calls = form.write((function["name"], function["arguments"]) for function in functions)
    return {"role": turn["role"], "content": join_paragraphs(turn["content"], calls)}


def _results_turn(results: list[Turn]) -> Turn:
    lines = [f"{turn['name'] or 'The tool'} returned: {turn['content']}" for turn in results]
    return {"role": "user", "content": join_paragraphs("\n".join(lines), _AFTER_RESULTS)}
