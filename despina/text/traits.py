"""Finds out what a chat template can do, by giving it made-up conversations."""

import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from despina.protocol.messages import Function
from despina.text.conversation import Turn, system_turn
from despina.text.patterns import one_of
from despina.text.tools.calls import CallSplitter, ToolUse
from despina.text.tools.formats import ToolFormat, tool_formats
from despina.text.tools.syntax import JSON

#: Renders turns and tools. It gives an empty text if the template refuses them.
Probe = Callable[[list[Turn], list[Any] | None], str]

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

_QUESTION = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": "Hello"}
_SYSTEM = system_turn("probe_instructions")
_PARAMETERS = {
    "type": "object",
    "properties": {"x": {"type": "string", "description": "A word."}},
    "required": ["x"],
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": "probe_offered", "description": "A tool.", "parameters": _PARAMETERS},
    }
]
_ARGUMENTS = {"x": "y"}
_RESULT = {"role": "tool", "tool_call_id": "000000000", "name": "f", "content": "probe_result"}


def _calling(*names: str) -> Turn:
    calls = [
        {"id": f"{i:09}", "type": "function", "function": {"name": name, "arguments": _ARGUMENTS}}
        for i, name in enumerate(names)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


_CALL = _calling("probe_called")


@dataclass(frozen=True)
class TemplateTraits:
    refuses_system: bool
    drops_system: bool
    #: It shows a first system message, but leaves out a later one without a word.
    drops_late_system: bool
    tool_format: ToolFormat
    #: It lists the tools, and we know the format that goes with that.
    knows_tools: bool
    shows_calls: bool
    shows_parallel_calls: bool
    shows_results: bool
    #: The field of a message in which it looks for reasoning.
    reasoning_key: str
    takes_text_beside_reasoning: bool

    @classmethod
    def find(cls, probe: Probe, tool_call_parser: str) -> Self:
        with_system = probe([_SYSTEM, _QUESTION], None)
        shows_system = _SYSTEM["content"] in with_system
        late = probe([_SYSTEM, _QUESTION, _ANSWER, system_turn("probe_late"), _QUESTION], None)

        listing, sample = probe([_QUESTION], _TOOLS), probe([_QUESTION, _CALL], _TOOLS)
        shows_calls = "probe_called" in sample
        candidates = tool_formats(tool_call_parser)
        if shows_calls:
            found = [form for form in candidates if _holds_call(sample, form)]
        else:
            found = [form for form in candidates if form.clues_in(listing)]
            found.sort(key=lambda form: -form.clues_in(listing))

        def round_trip(call: Turn) -> str:
            return probe([_QUESTION, call, _RESULT], _TOOLS)

        shown = (
            k for k in _REASONING_KEYS if "probe_idea" in round_trip(_CALL | {k: "probe_idea"})
        )
        key = next(shown, _REASONING_KEYS[0])
        return cls(
            refuses_system=not with_system and bool(probe([_QUESTION], None)),
            drops_system=not shows_system,
            drops_late_system=shows_system and bool(late) and "probe_late" not in late,
            tool_format=(found or candidates)[0],
            knows_tools="probe_offered" in listing and (bool(found) or tool_call_parser != "auto"),
            shows_calls=shows_calls,
            shows_parallel_calls="probe_second" in round_trip(_calling("f", "probe_second")),
            shows_results=_RESULT["content"] in round_trip(_CALL),
            reasoning_key=key,
            takes_text_beside_reasoning=not round_trip(_CALL)
            or bool(round_trip(_CALL | {"content": "a", key: "b"})),
        )


def _holds_call(sample: str, form: ToolFormat) -> bool:
    """Whether the format's reader finds the made-up call in what the template wrote."""
    function = Function(name="probe_called", parameters=_PARAMETERS)
    use = ToolUse(form, [function], form.openings, False, is_parallel=False, follows_text=False)
    for trigger in re.finditer(one_of(form.openings), sample):
        splitter = CallSplitter(use, itertools.repeat(""))
        _, calls = splitter.push(sample[trigger.start() :])
        # Some templates write JSON's arguments as Python does, although their models do not.
        if calls and (form.arguments is JSON or calls[0].arguments == json.dumps(_ARGUMENTS)):
            return True
    return False
