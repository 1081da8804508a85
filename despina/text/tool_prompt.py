"""Tools for a model whose template knows none: they are described, and used, in plain messages."""

import json
from itertools import groupby
from typing import Any

from despina.text.conversation import Turn, join_paragraphs, system_turn
from despina.text.formats import ToolFormat


def with_tool_prompt(
    turns: list[Turn], tools: list[dict[str, Any]], form: ToolFormat
) -> list[Turn]:
    """The conversation with no `tool` role and no `tool_calls` left in it."""
    plain: list[Turn] = []
    for are_results, group in groupby(turns, key=lambda turn: turn["role"] == "tool"):
        plain += [_results_turn(list(group))] if are_results else [_plain(t, form) for t in group]
    if not tools:
        return plain
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = form.write([("tool_name", {"argument": "value"})])
    prompt = f"You can call these tools:\n{listing}\n\nTo call one, reply with:\n{example}"
    return [system_turn(prompt), *plain]


def _plain(turn: Turn, form: ToolFormat) -> Turn:
    if "tool_calls" not in turn:
        return turn
    functions = [call["function"] for call in turn["tool_calls"]]
    calls = form.write((function["name"], function["arguments"]) for function in functions)
    return {"role": turn["role"], "content": join_paragraphs(turn["content"], calls)}


def _results_turn(results: list[Turn]) -> Turn:
    lines = [f"{turn['name'] or 'The tool'} returned: {turn['content']}" for turn in results]
    return {"role": "user", "content": "\n".join(lines)}
