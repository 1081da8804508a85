"""Reads one choice's tokens: bytes to characters, then stops, then thoughts, then tool calls."""

import codecs
from collections.abc import Container
from dataclasses import dataclass, field

from despina.protocol.events import ToolCallDelta
from despina.text.stops import StopFilter
from despina.text.thinking import HeaderFilter, ThoughtSplitter
from despina.text.tokenizer import Tokenizer
from despina.text.tools.calls import CallSplitter


@dataclass
class Piece:
    """What a token added to the reply."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    #: The stop string that matched. The reply ends here.
    stop: str | None = None


class ReplyReader:
    def __init__(
        self,
        tokenizer: Tokenizer,
        hidden_ids: Container[int],
        stops: StopFilter,
        thoughts: ThoughtSplitter | None,
        calls: CallSplitter | None,
        headers: HeaderFilter | None,
    ) -> None:
        self._tokenizer = tokenizer
        self._hidden_ids = hidden_ids
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = stops
        self._thoughts = thoughts
        self._calls = calls
        self._headers = headers
        self._has_stopped = False
        #: The tokens of the think block, with its markers.
        self.reasoning_tokens = 0
        self._num_tokens = 0

    @property
    def called_tools(self) -> bool:
        """False if a stop has cut the last call short, since a client would try to run it."""
        return self._calls is not None and self._calls.has_whole_calls

    def push(self, token_id: int, may_stop: bool = True) -> Piece:
        """Reads the next token. A stop that is completed while `may_stop` is false is passed by."""
        self._num_tokens += 1
        token = self._tokenizer.token_bytes(token_id)
        is_hidden = token_id in self._hidden_ids
        text = token.decode() if is_hidden else self._utf8.decode(token)
        text, stop = self._stops.push(text, is_hidden, may_stop)
        self._has_stopped = stop is not None
        piece = self._split(text, is_last=self._has_stopped)
        piece.stop = stop
        return piece

    def finish(self, truncated: bool) -> Piece:
        """Gives up what was held back. Half a character is dropped if a limit cut it in two."""
        if self._has_stopped:
            return Piece()
        broken = self._utf8.decode(b"", final=True)
        return self._split(self._stops.flush() + ("" if truncated else broken), is_last=True)

    def _split(self, text: str, is_last: bool) -> Piece:
        piece = Piece(text)
        if self._thoughts:
            was_thinking = self._thoughts.is_thinking
            piece.reasoning, piece.text = self._thoughts.push(text)
            if was_thinking or self._thoughts.is_thinking or piece.reasoning:
                self.reasoning_tokens = self._num_tokens
            if is_last:
                reasoning, answer = self._thoughts.flush()
                piece.reasoning += reasoning
                piece.text += answer
        if self._calls:
            piece.text, piece.tool_calls = self._calls.push(piece.text)
            if is_last:
                piece.text += self._calls.flush()
        if self._headers:
            piece.text = self._headers.push(piece.text, is_last)
        return piece
