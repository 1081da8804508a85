"""Finds the calls that a model plainly meant, but wrote where its format has none.

No grammar has held these, so each is checked before it counts. What is no call after all is given
back as the text that it was.
"""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from despina.text.patterns import squeezed
from despina.text.stops import Words
from despina.text.tools.calls import CallRun, ToolUse
from despina.text.tools.schemas import ToolSchema

#: After this many broken calls in one thought, the rest of it is taken as it is.
_MAX_BROKEN_CALLS = 8

_FENCES = ("```json", "```xml", "```")
_TAGS = ("tools", "tool", "tool_calls", "function_call", "function", "response", "json")
_WRAPPERS = (*_FENCES, *(f"<{tag}>" for tag in _TAGS))
_ARGUMENT_KEYS = ("arguments", "parameters")
_OPENINGS = ('{"name":', '{"type":"function"', '{"function":', '{"arguments":', '{"parameters":')
_BETWEEN_CALLS = re.compile(rf"(?:[\s,]|{'|'.join(_FENCES)}|</?(?:{'|'.join(_TAGS)})>)*")
#: What a reply is has shown by then.
_MAX_OPENING_CHARS = 200


class Call(NamedTuple):
    name: str
    #: A JSON object.
    arguments: str


class ThoughtCalls:
    """Reads a think block. It keeps the latest calls in it, and holds their text back.

    A model that thinks on after a call was only drafting it, so its text is then reasoning.
    """

    def __init__(self, use: ToolUse) -> None:
        self.calls: list[Call] = []
        #: The text of `calls`, if nothing has followed them.
        self.markup = ""
        self._use = replace(use, is_parallel=True)
        self._triggers = Words(use.openings)
        self._held = ""
        self._run: CallRun | None = None
        self._num_broken = 0

    def push(self, text: str, is_last: bool) -> str:
        """The reasoning that this text adds."""
        reasoning = ""
        while True:
            if self._run is None:
                text = self._held + text
                trigger = self._triggers.find(text)
                undecided = len(text) if is_last else self._triggers.undecided_from(text)
                end = trigger.start if trigger else undecided
                reasoning += self._think_on(text[:end])
                if not trigger:
                    self._held = text[end:]
                    return reasoning
                self._run, self._held, text = CallRun(self._use, trigger.word), "", text[end:]
            self._held += text
            self._run.push(text)
            if not (is_last or self._run.is_over or self._run.is_astray):
                return reasoning
            broken, text = self._end_run(self._run)
            reasoning += self._think_on(broken)

    def _think_on(self, text: str) -> str:
        if self.markup and not text.strip():
            self.markup += text
            return ""
        text, self.markup = self.markup + text, ""
        return text

    def _end_run(self, run: CallRun) -> tuple[str, str]:
        """What turned out to be reasoning, and what is still to be read."""
        text, self._held, self._run = self._held, "", None
        calls = [_checked(self._use, name, arguments) for name, arguments in run.calls]
        if not (run.is_whole and all(calls)):
            self._num_broken += bool(calls)
            if self._num_broken == _MAX_BROKEN_CALLS:
                self._triggers = Words([])
            return text[: len(run.trigger)], text[len(run.trigger) :]
        rest = run.unread if run.is_over else ""
        self.calls = [*(self.calls if self.markup else []), *filter(None, calls)]
        self.markup += text.removesuffix(rest)
        return "", rest


class BareCalls:
    """Holds an answer back for as long as all of it could be the JSON of calls."""

    def __init__(self, use: ToolUse) -> None:
        self._use = use
        self._held = ""
        self._is_text = False

    def push(self, text: str) -> str:
        """The answer that this text adds."""
        self._held += text
        return "" if not self._is_text and self._could_be_calls() else self.release()

    def release(self) -> str:
        text, self._held, self._is_text = self._held, "", True
        return text

    def take_calls(self) -> list[Call]:
        """At the end of the reply. Empty if what is held is text after all."""
        text, found = self._held, list[Call | None]()
        with suppress(ValueError, RecursionError):
            while text := _BETWEEN_CALLS.sub("", text, count=1):
                value, end = json.JSONDecoder().raw_decode(text)
                found += map(self._as_call, value if isinstance(value, list) else [value])
                text = text[end:]
            if found and all(found):
                self._held = ""
                return list(filter(None, found))
        return []

    def _could_be_calls(self) -> bool:
        start = squeezed(self._held[:_MAX_OPENING_CHARS])
        while wrapper := next(filter(start.startswith, _WRAPPERS), None):
            if any(each != wrapper and each.startswith(start) for each in _WRAPPERS):
                return True
            start = start.removeprefix(wrapper)
        start = start.removeprefix("[")
        if name := re.match(r'\{"name":"([^"]*)"', start):
            return any(name[1] == squeezed(each.name) for each in self._use.functions)
        is_undecided = any(each.startswith(start) for each in (*_WRAPPERS, *_OPENINGS))
        return is_undecided or start.startswith(_OPENINGS)

    def _as_call(self, value: Any) -> Call | None:
        match value:
            case {"function": dict(inner)}:
                return self._as_call(inner)
            # With more than this, it is data: a tool's definition, say.
            case {"name": str(name), **rest} if rest.keys() <= {"type", "id", *_ARGUMENT_KEYS}:
                given = next((rest[key] for key in _ARGUMENT_KEYS if key in rest), None)
                text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
                return _checked(self._use, name, text)
        return None


def _checked(use: ToolUse, name: str, arguments: str) -> Call | None:
    """A strict tool's schema is a promise to the client. Any other's is for it to check."""
    function = next((each for each in use.functions if each.name == name), None)
    try:
        value = json.loads(arguments)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return None
    if not (function and isinstance(value, dict)):
        return None
    return (
        None if function.strict and not ToolSchema(function).fits(value) else Call(name, arguments)
    )
