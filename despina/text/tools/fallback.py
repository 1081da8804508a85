"""Tools for a model whose template knows none: they are described, and used, in plain messages.

A small model follows examples far better than instructions, and the last example most of all.
So a few made-up exchanges come first: some that need no tool, and then calls to the real tools.
"""

import json
from itertools import groupby
from typing import Any

from despina.text.conversation import Turn, join_paragraphs, num_system_turns, system_turn
from despina.text.tools.formats import ToolFormat

_INSTRUCTIONS = """\
You are a helpful assistant with these tools:
{tools}

When a tool can help with the request, reply only with a call, like this:
{call}
Otherwise answer directly. The conversation begins with a few examples."""

# Without this, small models call the same tool again and again.
_AFTER_RESULTS = "Answer my question from this result, in plain words."

_PLAIN_EXAMPLES = (
    ("What is the capital of Kenya?", "The capital of Kenya is Nairobi."),
    ("Who painted the Mona Lisa?", "Leonardo da Vinci painted it."),
    ("Hello!", "Hello! How can I help?"),
)
_MAX_CALL_EXAMPLES = 3
_MAX_EXAMPLE_WORDS = 30
_SAMPLE_WORDS = ("Alba", "Bruno", "Cora", "Dario")
_SAMPLE_NUMBERS = (7, 12, 3, 20)


def with_tool_prompt(
    turns: list[Turn], tools: list[dict[str, Any]], form: ToolFormat
) -> list[Turn]:
    """The conversation with no `tool` role and no `tool_calls` left in it."""
    plain = with_results_as_text([with_calls_as_text(turn, form) for turn in turns])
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
    calls = [_call_example(function, form) for function in functions[:_MAX_CALL_EXAMPLES]]
    return [
        {"role": role, "content": content}
        for exchange in (*_PLAIN_EXAMPLES, *calls)
        for role, content in zip(("user", "assistant"), exchange, strict=True)
    ]


def _call_example(function: dict[str, Any], form: ToolFormat) -> tuple[str, str]:
    """The request names the call's values, or the model would copy them into its own calls."""
    arguments = _sample_arguments(function.get("parameters", {}))
    purpose = function.get("description") or f"Please {function['name'].replace('_', ' ')}"
    request = " ".join(purpose.split()[:_MAX_EXAMPLE_WORDS]).partition(". ")[0].rstrip(".")
    if named := [str(value) for value in arguments.values() if type(value) in (str, int)]:
        request += f" for {' and '.join(named)}"
    return f"{request}.", form.write([(function["name"], arguments)])


def _sample_arguments(schema: dict[str, Any]) -> dict[str, Any]:
    properties = schema.get("properties")
    if not isinstance(properties, dict):
        return {}
    samples = zip(properties.items(), _SAMPLE_WORDS, _SAMPLE_NUMBERS, strict=False)
    return {name: _sample_value(each, word, number) for (name, each), word, number in samples}


def _sample_value(schema: Any, word: str, number: int) -> Any:
    match schema:
        case {"enum": [first, *_]} | {"const": first}:
            return first
        case {"anyOf": [first, *_]}:
            return _sample_value(first, word, number)
        case {"type": "integer" | "number"}:
            return number
        case {"type": "boolean"}:
            return True
        case {"type": "array"}:
            return [_sample_value(schema.get("items"), word, number)]
        case {"type": "object"}:
            return _sample_arguments(schema)
    return word


def with_calls_as_text(turn: Turn, form: ToolFormat) -> Turn:
    if "tool_calls" not in turn:
        return turn
    functions = [call["function"] for call in turn["tool_calls"]]
    calls = form.write((function["name"], function["arguments"]) for function in functions)
    rest = {key: value for key, value in turn.items() if key != "tool_calls"}
    return rest | {"content": join_paragraphs(turn["content"], calls)}


def with_results_as_text(turns: list[Turn]) -> list[Turn]:
    plain: list[Turn] = []
    for are_results, group in groupby(turns, key=lambda turn: turn["role"] == "tool"):
        run = list(group)
        plain += [_results_turn(run)] if are_results else run
    return plain


def _results_turn(results: list[Turn]) -> Turn:
    lines = [f"{turn['name'] or 'The tool'} returned: {turn['content']}" for turn in results]
    return {"role": "user", "content": join_paragraphs("\n".join(lines), _AFTER_RESULTS)}
