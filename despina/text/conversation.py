"""Turns a request's messages into the dictionaries that chat templates expect."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import groupby, takewhile
from typing import Any

from despina.protocol.json_input import partial_object
from despina.protocol.messages import Message, ToolCall
from despina.text.escaping import Escape, escape_within
from despina.text.images import marked_text
from despina.text.tools.calls import short_id

Turn = dict[str, Any]

_INSTRUCTING_ROLES = ("system", "developer")


def as_turns(
    messages: Sequence[Message],
    escape: Escape,
    escape_tags: Callable[[str, str], str],
    short_ids: bool,
    reasoning_key: str,
) -> list[Turn]:
    """Absent fields are left out, since templates test for them with `in` and `is defined`."""
    call_id = short_id if short_ids else escape
    called: dict[str | None, str] = {}

    def escape_content(role: str, text: str) -> str:
        return escape(escape_tags(role, text))

    turns = []
    for message in messages:
        called |= {call.id: call.function.name for call in message.tool_calls}
        content = marked_text(message, partial(escape_content, message.role))
        turn: Turn = {"role": message.role, "content": content}
        if message.role == "tool":
            turn["tool_call_id"] = call_id(message.tool_call_id or "")
            turn["name"] = escape(called.get(message.tool_call_id, ""))
        if message.name:
            turn["name"] = escape(message.name)
        if message.reasoning_content:
            turn["reasoning_content"] = turn[reasoning_key] = escape(message.reasoning_content)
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
        is_system = turn["role"] in _INSTRUCTING_ROLES
        if follows_system and (is_system or turn["role"] == "user"):
            result[-1] = _joined(result[-1], turn)
        else:
            result.append(turn | {"role": "user"} if is_system else turn)
        follows_system = is_system
    return result


def with_one_system_turn(turns: list[Turn]) -> list[Turn]:
    """The instructions at the start are joined, and later ones stay in place as the user's."""
    leading = list(takewhile(lambda turn: turn["role"] in _INSTRUCTING_ROLES, turns))
    first = [reduce(_joined, leading)] if leading else []
    return first + without_system_role(turns[len(leading) :])


def with_neighbours_joined(turns: list[Turn]) -> list[Turn]:
    """No two turns in a row have the same role, except for the results of calls."""
    result: list[Turn] = []
    for role, group in groupby(turns, key=lambda turn: turn["role"]):
        run = list(group)
        result += run if role == "tool" else [reduce(_joined, run)]
    return result


def with_user_first(turns: list[Turn]) -> list[Turn]:
    """A conversation that begins with the assistant's greeting gets an empty question."""
    start = sum(1 for _ in takewhile(lambda turn: turn["role"] in _INSTRUCTING_ROLES, turns))
    if start < len(turns) and turns[start]["role"] == "user":
        return turns
    return [*turns[:start], {"role": "user", "content": ""}, *turns[start:]]


def with_answers_after_results(turns: list[Turn]) -> list[Turn]:
    """For templates that let only the assistant speak next: the user's words join the result."""
    result: list[Turn] = []
    for turn in turns:
        if result and (result[-1]["role"], turn["role"]) == ("tool", "user"):
            result[-1] = _joined(result[-1], turn)
        else:
            result.append(turn)
    return result


def with_single_calls(turns: list[Turn]) -> list[Turn]:
    """Calls that were made together are made one after another, each followed by its result."""
    result: list[Turn] = []
    waiting: list[dict[str, Any]] = []
    for turn in turns:
        if waiting and turn["role"] == "tool":
            ids = [call["id"] for call in waiting]
            call = waiting.pop(
                ids.index(turn["tool_call_id"]) if turn["tool_call_id"] in ids else 0
            )
            if result[-1]["role"] == "tool":
                result.append({"role": "assistant", "content": ""})
            result[-1] = result[-1] | {"tool_calls": [call]}
        else:
            waiting = list(turn.get("tool_calls", []))
        result.append(turn)
    return result


def with_text_in_reasoning(turn: Turn, key: str) -> Turn:
    """For templates that take either reasoning or text before a call."""
    if "tool_calls" not in turn or key not in turn:
        return turn
    return turn | {"content": "", key: join_paragraphs(turn[key], turn["content"])}


def _joined(first: Turn, second: Turn) -> Turn:
    joined = second | first | {"content": join_paragraphs(first["content"], second["content"])}
    if "tool_calls" in first and "tool_calls" in second:
        joined["tool_calls"] = first["tool_calls"] + second["tool_calls"]
    return joined


def system_turn(content: str) -> Turn:
    return {"role": "system", "content": content}


def join_paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _function(call: ToolCall, escape: Escape) -> dict[str, Any]:
    arguments = call.function.arguments
    if isinstance(arguments, str):  # Templates want an object, even of arguments cut short.
        arguments = partial_object(arguments, keeps_open_string=True)
    return {"name": escape(call.function.name), "arguments": escape_within(arguments, escape)}
