"""Separates a reply's tool calls from its text. The grammar keeps the calls well formed."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from despina.errors import invalid, quoted
from despina.protocol.events import ToolCallDelta
from despina.protocol.messages import Function, NamedToolChoice
from despina.protocol.options import GenerationOptions
from despina.text.stops import Words
from despina.text.tools.formats import SPACE, ToolFormat, loosely, spell_name

_SHORT_ID_CHARS = 9
_ID_CHARS = 24
_NOTHING = "(?!)"
_WHITESPACE = " \t\r\n"


@dataclass(frozen=True)
class ToolUse:
    """The calls that one request's replies may make."""

    form: ToolFormat
    functions: list[Function]
    openings: Mapping[str, str]
    is_required: bool
    is_parallel: bool
    follows_text: bool

    @classmethod
    def of(cls, options: GenerationOptions, form: ToolFormat) -> Self | None:
        choice = options.tool_choice
        functions = [tool.function for tool in options.tools]
        if choice == "none" or (choice == "auto" and not functions):
            return None
        if isinstance(choice, NamedToolChoice):
            functions = [each for each in functions if each.name == choice.function.name]
            if not functions:
                name = quoted(choice.function.name)
                raise invalid(f"tool_choice names {name}, which is not in tools.", "tool_choice")
        elif not functions:
            raise invalid("tool_choice is 'required', but tools is empty.", "tool_choice")

        is_required = choice != "auto"
        openings = form.openings
        if options.structured_outputs and not is_required:
            # A call that opened as bare JSON could not be told from the structured answer.
            openings = {trigger: lead for trigger, lead in openings.items() if trigger[0] != "{"}
        return cls(
            form,
            functions,
            openings,
            is_required,
            is_parallel=options.parallel_tool_calls and isinstance(choice, str),
            follows_text=form.follows_text and not (is_required or options.structured_outputs),
        )


def short_id(call_id: str) -> str:
    """The id as nine letters or digits. One that already is stays as it is."""
    if len(call_id) == _SHORT_ID_CHARS and call_id.isascii() and call_id.isalnum():
        return call_id
    return _digest(call_id)[:_SHORT_ID_CHARS]


def call_id(form: ToolFormat, source: str) -> str:
    return short_id(source) if form.has_short_ids else f"call_{_digest(source)[:_ID_CHARS]}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


class _ObjectScanner:
    """Finds where a JSON object ends."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._is_escaped = False

    def find_end(self, text: str) -> int | None:
        """Reads on through `text`; the index just past the closing brace, if it is there."""
        for index, char in enumerate(text):
            if self._is_escaped:
                self._is_escaped = False
            elif char == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._is_escaped = char == "\\"
            elif char in "{}":
                self._depth += 1 if char == "{" else -1
                if self._depth == 0:
                    return index + 1
        return None


class CallSplitter:
    def __init__(self, use: ToolUse, call_ids: Iterator[str]) -> None:
        self._use = use
        self._call_ids = call_ids
        self._triggers = Words(use.openings)
        self._held = ""
        self._has_text = False
        # Once a trigger is seen: a pattern for what comes before the next call's name.
        self._before_name: str | None = None
        self._arguments: _ObjectScanner | None = None
        self.num_calls = 0

    @property
    def has_whole_calls(self) -> bool:
        return self.num_calls > 0 and self._arguments is None

    def push(self, text: str) -> tuple[str, list[ToolCallDelta]]:
        """The plain text and the parts of calls that this text adds."""
        self._held += text
        plain = self._read_text() if self._before_name is None else ""
        deltas = []
        while self._held and (delta := self._read_call()):
            deltas.append(delta)
        return plain, deltas

    def flush(self) -> str:
        """A first call that was cut short before its name is returned as the text it was."""
        rest, self._held = self._held, ""
        return "" if self.num_calls else rest

    def _read_text(self) -> str:
        if self._has_text and not self._use.follows_text:
            return self._take(len(self._held))
        # Leading whitespace waits, so that a reply of only calls has no text.
        first = 0 if self._has_text else len(self._held) - len(self._held.lstrip(_WHITESPACE))
        match = self._triggers.find(self._held)
        end = match.start if match else self._triggers.undecided_from(self._held)
        if end > first and not self._use.follows_text:
            match, end = None, len(self._held)
        if match:
            lead = self._use.openings[match.word]
            self._before_name = f"{SPACE}*{re.escape(match.word)}{loosely(lead)}"
        if end <= first:
            return ""
        self._has_text = True
        return self._take(end)

    def _read_call(self) -> ToolCallDelta | None:
        if self._arguments:
            delta = ToolCallDelta(index=self.num_calls - 1)
        elif name := self._read_name():
            delta = ToolCallDelta(index=self.num_calls, id=next(self._call_ids), name=name)
            self.num_calls += 1
            self._arguments = _ObjectScanner()
        else:
            return None
        end = self._arguments.find_end(self._held)
        delta.arguments = self._take(end or len(self._held))
        if end:
            self._arguments = None
            joint = self._use.form.joint
            self._before_name = loosely(joint) if joint else _NOTHING
        return delta

    def _read_name(self) -> str | None:
        """Consumes everything up to the next call's arguments, once it is all there."""
        if self._before_name is None:
            return None
        pattern = rf"{self._before_name}(.+?){loosely(self._use.form.middle)}(?=\{{)"
        if not (head := re.match(pattern, self._held)):
            return None
        self._take(head.end())
        names = (function.name for function in self._use.functions)
        return next((name for name in names if spell_name(name) == head[1]), head[1])

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken
