"""Turns a request's messages into the dictionaries that chat templates expect."""

from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from despina.protocol.messages import Message, ToolCall
from despina.text.escaping import Escape, escape_within
from despina.text.images import marked_text
from despina.text.tools.calls import short_id

Turn = dict[str, Any]


def as_turns(messages: Sequence[Message], escape: Escape, short_ids: bool) -> list[Turn]:
    """Absent fields are left out, since templates test for them with `in` and `is defined`."""
    call_id = short_id if short_ids else escape
    called: dict[str | None, str] = {}
    turns = []
    for message in messages:
        called |= {call.id: call.function.name for call in message.tool_calls}
        turn: Turn = {"role": message.role, "content": marked_text(message, escape)}
        if message.role == "tool":
            turn["tool_call_id"] = call_id(message.tool_call_id or "")
            turn["name"] = escape(called.get(message.tool_call_id, ""))
        if message.name:
            turn["name"] = escape(message.name)
        if message.reasoning_content:
            turn["reasoning_content"] = escape(message.reasoning_content)
        if message.tool_calls:
            turn["tool_calls"] = [
                {"id": call_id(call.id), "type": "function", "function": _function(call, escape)}
                for call in message.tool_calls
            ]
        turns.append(turn)
    return turns


def num_system_turns(turns: list[Turn]) -> int:
    """How many the conversation begins with."""
    return next((i for i, turn in enumerate(turns) if turn["role"] != "system"), len(turns))


def join_leading_system_turns(turns: list[Turn]) -> list[Turn]:
    """Many templates read only one system message, and drop or refuse a second."""
    count = num_system_turns(turns)
    if count < 2:
        return turns
    return [system_turn(join_paragraphs(*(t["content"] for t in turns[:count]))), *turns[count:]]


def without_system_role(turns: list[Turn]) -> list[Turn]:
    """For templates that have none: instructions become the start of the user's next message."""
    result: list[Turn] = []
    follows_system = False
    for turn in turns:
        if follows_system and turn["role"] in ("system", "user"):
            result[-1]["content"] = join_paragraphs(result[-1]["content"], turn["content"])
        else:
            result.append(turn | {"role": "user"} if turn["role"] == "system" else turn)
        follows_system = turn["role"] == "system"
    return result


def system_turn(content: str) -> Turn:
    return {"role": "system", "content": content}


def join_paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _function(call: ToolCall, escape: Escape) -> dict[str, Any]:
    arguments = call.function.arguments
    if isinstance(arguments, str):
        arguments = _parse_arguments(arguments)
    return {"name": escape(call.function.name), "arguments": escape_within(arguments, escape)}


def _parse_arguments(text: str) -> dict[str, Any]:
    """Templates want an object. Of arguments that were cut short, they get what is there."""
    try:
        arguments = from_json(text, allow_partial="trailing-strings")
    except (ValueError, TypeError):
        return {}
    return arguments if isinstance(arguments, dict) else {}
