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
from despina.text.patterns import loosely, one_of, squeezed
from despina.text.sets import with_sets_marked
from despina.text.stops import Words
from despina.text.tools.argument_reader import ArgumentReader, Reading
from despina.text.tools.formats import ToolFormat
from despina.text.tools.lark import GrammarError, as_pattern
from despina.text.tools.schemas import ToolSchema
from despina.text.tools.syntax import spellings

_SHORT_ID_CHARS = 9
_ID_CHARS = 24
#: More than any format writes between two calls' arguments, apart from the name.
_MAX_MARKUP_CHARS = 200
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
    #: Whether the model may also answer as it likes.
    in_free_text: bool = False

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
        in_free_text = not (is_required or options.structured_outputs)
        return cls(
            form,
            list(map(_as_enforced, functions)),
            openings,
            is_required,
            is_parallel=options.parallel_tool_calls and isinstance(choice, str),
            follows_text=form.follows_text and in_free_text,
            in_free_text=in_free_text,
        )

    @property
    def goes_on(self) -> bool:
        """Whether anything may follow the end of the first calls."""
        return self.is_parallel and self.form.joint is not None


def _as_enforced(function: Function) -> Function:
    if grammar := function.input_grammar:
        try:
            pattern = (
                as_pattern(grammar.definition) if grammar.syntax == "lark" else grammar.definition
            )
        except GrammarError as error:
            message = f"The grammar of {quoted(function.name)} cannot be enforced: {error}."
            raise invalid(message, "tools") from None
        text = {"type": "string", "pattern": f"^(?:{pattern})$"}
        schema = {"properties": {"input": text}, "required": ["input"]}
        return Function(name=function.name, parameters=schema, strict=True)
    if function.parameters is None:
        return function
    return function.model_copy(update={"parameters": with_sets_marked(function.parameters)})


def short_id(call_id: str) -> str:
    """The id as nine letters or digits. One that already is stays as it is."""
    if len(call_id) == _SHORT_ID_CHARS and call_id.isascii() and call_id.isalnum():
        return call_id
    return _digest(call_id)[:_SHORT_ID_CHARS]


def call_id(source: str, is_short: bool) -> str:
    return short_id(source) if is_short else f"call_{_digest(source)[:_ID_CHARS]}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


class CallRun:
    """Reads from a trigger to the format's end, which is one call or a list of them."""

    def __init__(self, use: ToolUse, trigger: str) -> None:
        self.trigger = trigger
        #: Each is a name, and the JSON of the arguments so far.
        self.calls: list[tuple[str, str]] = []
        self.is_in_arguments = self.is_over = False
        self._use = use
        self._functions = {use.form.spell_name(each.name): each for each in use.functions}
        self._reader = ArgumentReader()
        self._reading = self._read()

    @property
    def unread(self) -> str:
        return self._reader.text

    @property
    def is_whole(self) -> bool:
        """Also if only its closing tags are missing."""
        lacks_end = squeezed(self._use.form.end).startswith(squeezed(self.unread))
        return self.is_over or (bool(self.calls) and not self.is_in_arguments and lacks_end)

    @property
    def is_astray(self) -> bool:
        """No name follows where one must. That cannot happen under the grammar."""
        longest = _MAX_MARKUP_CHARS + max(map(len, self._functions))
        return not self.is_in_arguments and len(self.unread) > longest

    def push(self, text: str) -> None:
        self._reader.text += text
        next(self._reading, None)
        self._keep_arguments()

    def _read(self) -> Reading[None]:
        form, syntax = self._use.form, self._use.form.arguments
        starts = spellings(syntax.open, syntax.before_key) + spellings(syntax.open, syntax.close)
        head = f"(?P<name>{one_of(self._functions)}){form.middle_pattern}(?={one_of(starts)})"
        later = f"{loosely(form.list_joint)}{head}" if form.list_joint else "(?P<name>(?!))"
        expected = re.escape(self.trigger) + loosely(self._use.openings[self.trigger]) + head
        while name := (yield from self._reader.expect(expected))["name"]:
            function = self._functions[name]
            self.calls.append((function.name, ""))
            self.is_in_arguments = True
            yield from self._reader.object(syntax, ToolSchema(function).argument_types)
            self._keep_arguments()
            self.is_in_arguments = False
            expected = f"{later}|{loosely(form.end.rstrip())}"
        self.is_over = True

    def _keep_arguments(self) -> None:
        if self._reader.output:
            name, arguments = self.calls[-1]
            self.calls[-1], self._reader.output = (name, arguments + self._reader.output), ""


class CallSplitter:
    def __init__(self, use: ToolUse, call_ids: Iterator[str]) -> None:
        self.num_calls = 0
        self._use = use
        self._call_ids = call_ids
        self._triggers = Words(use.openings)
        self._held = ""
        #: Since the start, or the latest call.
        self._has_text = False
        self._run: CallRun | None = None
        #: For each call of the run, how much of its arguments has been passed on.
        self._num_passed: list[int] = []

    @property
    def has_whole_calls(self) -> bool:
        return bool(self.num_calls) and not (self._run and self._run.is_in_arguments)

    @property
    def is_undecided(self) -> bool:
        """Whether neither a call nor a text has begun since the start, or the latest call."""
        return not (self._run or self._has_text or self._held.strip(_WHITESPACE))

    def push(self, text: str) -> tuple[str, list[ToolCallDelta]]:
        """The plain text and the parts of calls that this text adds."""
        plain, deltas = "", list[ToolCallDelta]()
        while True:
            if self._run is None:
                self._held += text
                plain += self._read_text()
                if self._run is None:
                    return plain, deltas
                text, self._held = self._held, ""
            self._run.push(text)
            deltas += self._news(self._run)
            if not self._run.is_over:
                return plain, deltas
            text, self._run, self._has_text, self._num_passed = self._run.unread, None, False, []

    def flush(self) -> str:
        """The markup of a call that was cut short before its name is dropped."""
        rest, self._held = self._held, ""
        return "" if self.num_calls and not self._has_text else rest

    def add_call(self, name: str, arguments: str) -> ToolCallDelta:
        self.num_calls += 1
        call_id = next(self._call_ids)
        return ToolCallDelta(index=self.num_calls - 1, id=call_id, name=name, arguments=arguments)

    def _read_text(self) -> str:
        held = self._held
        if self._has_text and not self._use.follows_text:
            self._held = ""
            return held
        # Leading whitespace waits, so that a reply of only calls has no text.
        first = 0 if self._has_text else len(held) - len(held.lstrip(_WHITESPACE))
        match = self._triggers.find(held)
        end = match.start if match else self._triggers.undecided_from(held)
        if end > first and not self._use.follows_text:
            match, end = None, len(held)
        if match:
            self._run = CallRun(self._use, match.word)
        if match or end > first:
            self._held = held[end:]
        self._has_text |= end > first
        return held[:end] if end > first else ""

    def _news(self, run: CallRun) -> Iterator[ToolCallDelta]:
        for index, (name, arguments) in enumerate(run.calls):
            if index == len(self._num_passed):
                self._num_passed.append(len(arguments))
                yield self.add_call(name, arguments)
            elif gain := arguments[self._num_passed[index] :]:
                self._num_passed[index] = len(arguments)
                yield ToolCallDelta(index=self.num_calls - 1, arguments=gain)
