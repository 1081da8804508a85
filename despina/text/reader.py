"""Reads one choice's tokens: bytes to characters, then thoughts, then stops, then tool calls."""

import codecs
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from despina.protocol.events import ToolCallDelta
from despina.protocol.options import GenerationOptions
from despina.text.headers import HeaderFilter
from despina.text.sets import RepeatFilter, SetMap, find_sets
from despina.text.stops import StopFilter, Words
from despina.text.thinking import AnswerUnwrapper, Thinking, ThoughtSplitter
from despina.text.tokenizer import Tokenizer
from despina.text.tools.calls import CallSplitter, ToolUse
from despina.text.tools.schemas import ToolSchema
from despina.text.tools.strays import BareCalls, ThoughtCalls


@dataclass
class Piece:
    """What a token added to the reply."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    #: The stop string that matched. The reply ends here.
    stop: str | None = None


class ReplyFormat:
    """What the readers of one request's choices share."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        options: GenerationOptions,
        hidden_ids: Container[int],
        thinking: Thinking | None,
        tools: ToolUse | None,
        answer_sets: SetMap | None,
    ) -> None:
        self.tokenizer = tokenizer
        self.hidden_ids = hidden_ids
        self.thinking = thinking
        self.tools = tools
        self.shows_stop = options.include_stop_str_in_output
        # A stop that names a tag holds wherever the tag stands. Any other is for the answer.
        tag_stops = {stop for stop in options.stop if self._names_a_tag(stop)}
        self.tag_stops, self.answer_stops = Words(tag_stops), Words(set(options.stop) - tag_stops)
        self.answer_sets = answer_sets
        functions = tools.functions if tools else []
        self.argument_sets = {each.name: find_sets(ToolSchema(each)) for each in functions}

    @property
    def has_sets(self) -> bool:
        return bool(self.answer_sets) or any(self.argument_sets.values())

    def _names_a_tag(self, stop: str) -> bool:
        if self.thinking is None:
            return False
        return self.thinking.end in stop or len(self.tokenizer.split_at_special_tokens(stop)) > 1


class ReplyReader:
    def __init__(self, form: ReplyFormat, call_ids: Iterator[str]) -> None:
        self._form = form
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._tag_stops = StopFilter(form.tag_stops, form.shows_stop)
        self._answer_stops = StopFilter(form.answer_stops, form.shows_stop)
        self._thoughts = ThoughtSplitter(form.thinking) if form.thinking else None
        self._headers = HeaderFilter() if form.thinking and form.thinking.headers else None
        self._wrapper = AnswerUnwrapper() if form.thinking and form.thinking.wraps_answer else None
        self._answer_repeats = RepeatFilter(form.answer_sets) if form.answer_sets else None
        self._calls = _CallReader(form, form.tools, call_ids) if form.tools else None
        self._has_stopped = False
        #: The tokens of the think block, with its markers.
        self.reasoning_tokens = 0
        self._num_tokens = 0

    @property
    def called_tools(self) -> bool:
        """False if a stop has cut the last call short, since a client would try to run it."""
        return self._calls is not None and self._calls.splitter.has_whole_calls

    @property
    def is_looping_in_set(self) -> bool:
        filters = (self._answer_repeats, self._calls.repeats if self._calls else None)
        return any(each.is_looping for each in filters if each)

    def push(self, token_id: int, may_stop: bool = True) -> Piece:
        """Reads the next token. A stop that is completed while `may_stop` is false is passed by."""
        self._num_tokens += 1
        token = self._form.tokenizer.token_bytes(token_id)
        hidden = token.decode() if token_id in self._form.hidden_ids else ""
        text, stop = self._tag_stops.push(
            hidden or self._utf8.decode(token), bool(hidden), may_stop
        )
        piece = self._split_thought(text, is_last=stop is not None)
        piece.text, piece.stop = self._answer_stops.push(piece.text, False, may_stop)
        if hidden and not (piece.stop or self._is_thinking):
            text, piece.stop = self._answer_stops.push(hidden, True, may_stop)
            piece.text += text
        piece.stop = piece.stop or stop
        self._has_stopped = piece.stop is not None
        return self._split_answer(piece, is_last=self._has_stopped, truncated=False)

    def finish(self, truncated: bool) -> Piece:
        """Gives up what was held back. Half a character is dropped if a limit cut it in two."""
        if self._has_stopped:
            return Piece()
        broken = self._utf8.decode(b"", final=True)
        piece = self._split_thought(self._tag_stops.flush() + ("" if truncated else broken), True)
        piece.text, _ = self._answer_stops.push(piece.text, False, may_stop=False)
        return self._split_answer(piece, is_last=True, truncated=truncated)

    @property
    def _is_thinking(self) -> bool:
        return self._thoughts is not None and self._thoughts.is_thinking

    def _split_thought(self, text: str, is_last: bool) -> Piece:
        if self._thoughts is None:
            return Piece(text)
        was_thinking = self._is_thinking
        reasoning, answer = self._thoughts.push(text)
        if was_thinking or self._is_thinking or reasoning:
            self.reasoning_tokens = self._num_tokens
        last_reasoning, last_answer = self._thoughts.flush() if is_last else ("", "")
        answer += last_answer
        if self._wrapper:
            answer = self._wrapper.push(answer, is_last)
        return Piece(answer, reasoning + last_reasoning)

    def _split_answer(self, piece: Piece, is_last: bool, truncated: bool) -> Piece:
        if is_last:
            piece.text += self._answer_stops.flush()
        if self._calls:
            self._calls.split(piece, is_last)
        if self._headers:
            reasoning, piece.text = self._headers.push(piece.text, is_last)
            piece.reasoning += reasoning
        if self._calls:
            self._calls.gather_strays(piece, self._is_thinking, is_last, truncated)
            self._calls.drop_repeats(piece, is_last)
        if repeats := self._answer_repeats:
            piece.text = repeats.push(piece.text) + (repeats.flush() if is_last else "")
        return piece


class _CallReader:
    """Each method moves what it finds within a piece."""

    def __init__(self, form: ReplyFormat, use: ToolUse, call_ids: Iterator[str]) -> None:
        self.splitter = CallSplitter(use, call_ids)
        self._use = use
        self._sets = form.argument_sets
        self.repeats: RepeatFilter | None = None
        self._thought = ThoughtCalls(use)
        self._bare = BareCalls(use)
        self._has_answer = False

    def split(self, piece: Piece, is_last: bool) -> None:
        piece.text, piece.tool_calls = self.splitter.push(piece.text)
        if is_last:
            piece.text += self.splitter.flush()

    def gather_strays(
        self, piece: Piece, is_thinking: bool, is_last: bool, truncated: bool
    ) -> None:
        """They count only once the reply has ended by itself, and with no proper call."""
        if not self._use.in_free_text:
            return
        thought, bare = self._thought, self._bare
        if self._use.follows_text:
            piece.reasoning = thought.push(piece.reasoning, is_last or not is_thinking)
        self._has_answer |= bool(piece.text.strip())
        piece.text = bare.push(piece.text)
        if not (is_last or self.splitter.num_calls):
            return
        calls = [] if truncated or self.splitter.num_calls else bare.take_calls()
        if not (calls or truncated or self.splitter.num_calls):
            calls = thought.calls if thought.markup or not self._has_answer else []
        if calls is not thought.calls:
            piece.reasoning += thought.markup
        thought.markup = ""
        rest = bare.release()
        piece.text += "" if calls and not self._has_answer else rest
        piece.tool_calls += [
            self.splitter.add_call(*call)
            for call in (calls if self._use.is_parallel else calls[:1])
        ]

    def drop_repeats(self, piece: Piece, is_last: bool) -> None:
        for delta in piece.tool_calls:
            if delta.name is not None:
                sets = self._sets[delta.name]
                self.repeats = RepeatFilter(sets) if sets else None
            if self.repeats:
                delta.arguments = self.repeats.push(delta.arguments)
        if is_last and self.repeats and (rest := self.repeats.flush()):
            piece.tool_calls.append(
                ToolCallDelta(index=self.splitter.num_calls - 1, arguments=rest)
            )
