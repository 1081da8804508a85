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
from despina.text.patterns import SPACE, loosely, one_of
from despina.text.stops import Words
from despina.text.tools.argument_reader import ArgumentReader, Reading
from despina.text.tools.formats import ToolFormat
from despina.text.tools.schemas import ToolSchema
from despina.text.tools.syntax import spellings

_SHORT_ID_CHARS = 9
_ID_CHARS = 24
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
            openings = {
                t: lead for t, lead in openings.items() if not t.startswith("{") and t != "["
            }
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


class CallSplitter:
    def __init__(self, use: ToolUse, call_ids: Iterator[str]) -> None:
        self._use = use
        self._call_ids = call_ids
        self._triggers = Words(use.openings)
        self._has_text = False
        self._reader = ArgumentReader()
        # Set once a trigger is seen.
        self._calls: Reading[None] | None = None
        self._deltas: list[ToolCallDelta] = []
        self._num_begun = self._num_ended = 0

    @property
    def has_whole_calls(self) -> bool:
        return 0 < self._num_begun == self._num_ended

    def push(self, text: str) -> tuple[str, list[ToolCallDelta]]:
        """The plain text and the parts of calls that this text adds."""
        self._reader.text += text
        plain = "" if self._calls else self._read_text()
        if self._calls:
            next(self._calls, None)
            self._pass_arguments_on()
        deltas, self._deltas = self._deltas, []
        return plain, deltas

    def flush(self) -> str:
        """A first call that was cut short before its name is returned as the text it was."""
        rest, self._reader.text = self._reader.text, ""
        return "" if self._num_begun else rest

    def _read_text(self) -> str:
        held = self._reader.text
        if self._has_text and not self._use.follows_text:
            return self._reader.take(len(held))
        # Leading whitespace waits, so that a reply of only calls has no text.
        first = 0 if self._has_text else len(held) - len(held.lstrip(_WHITESPACE))
        match = self._triggers.find(held)
        end = match.start if match else self._triggers.undecided_from(held)
        if end > first and not self._use.follows_text:
            match, end = None, len(held)
        if match:
            lead = loosely(self._use.openings[match.word])
            self._calls = self._read_calls(f"{SPACE}*{re.escape(match.word)}{lead}")
        if end <= first:
            return ""
        self._has_text = True
        return self._reader.take(end)

    def _read_calls(self, before_name: str) -> Reading[None]:
        form = self._use.form
        functions = {form.spell_name(each.name): each for each in self._use.functions}
        syntax = form.arguments
        starts = spellings(syntax.open, syntax.before_key) + spellings(syntax.open, syntax.close)
        head = f"({one_of(functions)}){form.middle_pattern}(?={one_of(starts)})"
        while True:
            function = functions[(yield from self._reader.expect(before_name + head))[1]]
            call_id = next(self._call_ids)
            self._deltas.append(
                ToolCallDelta(index=self._num_begun, id=call_id, name=function.name)
            )
            self._num_begun += 1
            yield from self._reader.object(syntax, ToolSchema(function).argument_types)
            self._pass_arguments_on()
            self._num_ended += 1
            if form.joint is None:
                return
            before_name = loosely(form.joint)

    def _pass_arguments_on(self) -> None:
        if self._reader.output:
            if not self._deltas:
                self._deltas.append(ToolCallDelta(index=self._num_begun - 1))
            self._deltas[-1].arguments, self._reader.output = self._reader.output, ""
