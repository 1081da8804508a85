"""Separates a reply's think block from its answer."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from despina.text.stops import Words
from despina.text.tools.formats import SPACE

#: Patterns for the whitespace that belongs to a think block. Grammars allow the same.
BEFORE_THOUGHT = SPACE + "{0,2}"
MAX_NEWLINES_AFTER_THOUGHT = 2


@dataclass(frozen=True)
class Thinking:
    """The think block that one request's replies may begin with."""

    #: Empty if only the prompt can open the block.
    start: str
    end: str
    is_open: bool


class _Place(Enum):
    START = auto()
    THOUGHT = auto()
    GAP = auto()
    ANSWER = auto()


class ThoughtSplitter:
    def __init__(self, thinking: Thinking) -> None:
        self._thinking = thinking
        self._end = Words([thinking.end])
        self._place = _Place.START
        self._held = ""

    @property
    def is_thinking(self) -> bool:
        return self._place is _Place.THOUGHT or (
            self._place is _Place.START and self._thinking.is_open
        )

    def push(self, text: str) -> tuple[str, str]:
        """The reasoning and the answer that this text adds."""
        self._held += text
        if self._place is _Place.START:
            self._read_start()
        reasoning = self._read_thought() if self._place is _Place.THOUGHT else ""
        if self._place is _Place.GAP:
            self._read_gap()
        return reasoning, self._take(len(self._held)) if self._place is _Place.ANSWER else ""

    def flush(self) -> tuple[str, str]:
        rest = self._take(len(self._held))
        if self._place is _Place.GAP:
            return "", ""
        return (rest, "") if self.is_thinking else ("", rest)

    def _read_start(self) -> None:
        start = self._thinking.start
        text = re.sub(f"^{BEFORE_THOUGHT}", "", self._held)
        if start and text.startswith(start):
            self._held, self._place = text.removeprefix(start), _Place.THOUGHT
        elif not (start and start.startswith(text)):
            self._place = _Place.THOUGHT if self._thinking.is_open else _Place.ANSWER

    def _read_thought(self) -> str:
        if not (end := self._end.find(self._held)):
            return self._take(self._end.undecided_from(self._held))
        self._place = _Place.GAP
        return self._take(end.end)[: end.start]

    def _read_gap(self) -> None:
        newlines = len(self._held) - len(self._held.lstrip("\n"))
        if newlines < len(self._held) or newlines >= MAX_NEWLINES_AFTER_THOUGHT:
            self._take(min(newlines, MAX_NEWLINES_AFTER_THOUGHT))
            self._place = _Place.ANSWER

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken
