"""How each family of models writes a think block, and how it is told from the answer."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from despina.errors import SetupError, quoted
from despina.text.patterns import SPACE
from despina.text.stops import Words

#: Patterns for the whitespace that belongs to a think block. Grammars allow the same.
BEFORE_THOUGHT = SPACE + "{0,2}"
MAX_NEWLINES_AFTER_THOUGHT = 2


@dataclass(frozen=True)
class ThinkFormat:
    #: The names that `--reasoning-parser` takes for it, which are vLLM's.
    names: tuple[str, ...]
    start: str
    end: str
    #: Headers that the model writes around the parts of its answer, and that are never shown.
    #: The first comes before the answer proper.
    headers: tuple[str, ...] = ()


THINK = ThinkFormat(
    (
        *("deepseek_r1", "deepseek_v3", "qwen3", "glm45", "glm47", "nemotron_v3", "olmo3"),
        *("minimax_m2", "mimo", "poolside_v1", "step3", "step3p5"),
    ),
    "<think>",
    "</think>",
)
_ANALYSIS, _NEXT_MESSAGE = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
THINK_FORMATS = (
    THINK,
    ThinkFormat(("mistral",), "[THINK]", "[/THINK]"),
    ThinkFormat(("seed_oss",), "<seed:think>", "</seed:think>"),
    ThinkFormat(("gemma4",), "<|channel>thought\n", "<channel|>"),
    ThinkFormat(("minimax_m3",), "<mm:think>", "</mm:think>"),
    ThinkFormat(("granite",), "Here is my thought process:", "Here is my response:"),
    ThinkFormat(
        ("openai_gptoss",),
        _ANALYSIS,
        _NEXT_MESSAGE,
        (
            "<|channel|>final<|message|>",
            "<|channel|>commentary<|message|>",
            _ANALYSIS,
            _NEXT_MESSAGE,
        ),
    ),
)


def think_format(parser: str, template_source: str) -> ThinkFormat | None:
    for form in THINK_FORMATS:
        is_mentioned = form.start in template_source or form.end in template_source
        if parser in form.names or (parser == "auto" and is_mentioned):
            return form
    if parser in ("auto", "none"):
        return None
    known = ", ".join(sorted(name for form in THINK_FORMATS for name in form.names))
    raise SetupError(
        f"Unknown --reasoning-parser {quoted(parser)}. Choose one of: auto, none, {known}."
    )


@dataclass(frozen=True)
class Thinking:
    """The think block that one request's replies may begin with."""

    #: Empty if only the prompt can open the block.
    start: str
    end: str
    is_open: bool
    headers: tuple[str, ...] = ()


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


class HeaderFilter:
    """Takes a format's headers out of the answer."""

    def __init__(self, headers: tuple[str, ...]) -> None:
        self._headers = Words(headers)
        self._held = ""

    def push(self, text: str, is_last: bool) -> str:
        text, shown = self._held + text, ""
        while header := self._headers.find(text):
            shown += text[: header.start]
            text = text[header.end :]
        decided = self._headers.undecided_from(text)
        # At the end, a whole tag is of a header that was cut short, and less may be the answer's.
        if is_last and ">" not in text[decided:]:
            decided = len(text)
        self._held = text[decided:]
        return shown + text[:decided]
