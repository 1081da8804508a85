"""How each family of models writes a think block, and how it is told from the answer."""

import re
from dataclasses import dataclass, replace
from enum import Enum, auto

from despina.errors import SetupError, quoted
from despina.text.headers import TAGS
from despina.text.patterns import SPACE
from despina.text.stops import Words

#: Patterns for the whitespace that belongs to a think block. Grammars allow the same.
BEFORE_THOUGHT = SPACE + "{0,2}"
MAX_NEWLINES_AFTER_THOUGHT = 2
#: Granite 3.3 puts these around the answer that follows a thought.
ANSWER_TAGS = ("<response>", "</response>")


@dataclass(frozen=True)
class ThinkFormat:
    #: The names that `--reasoning-parser` takes for it, which are vLLM's.
    names: tuple[str, ...]
    start: str
    end: str
    #: The tags of the headers that part its reply into messages, if it has any.
    headers: tuple[str, ...] = ()
    #: Whether the answer may stand in `ANSWER_TAGS`.
    wraps_answer: bool = False


THINK = ThinkFormat(
    (
        *("deepseek_r1", "deepseek_v3", "qwen3", "glm45", "glm47", "nemotron_v3", "olmo3"),
        *("minimax_m2", "mimo", "poolside_v1", "step3", "step3p5"),
    ),
    "<think>",
    "</think>",
)
THINK_FORMATS = (
    THINK,
    ThinkFormat(("mistral",), "[THINK]", "[/THINK]"),
    ThinkFormat(("seed_oss",), "<seed:think>", "</seed:think>"),
    ThinkFormat(("gemma4",), "<|channel>thought\n", "<channel|>"),
    ThinkFormat(("minimax_m3",), "<mm:think>", "</mm:think>"),
    ThinkFormat(("granite",), "Here is my thought process:", "Here is my response:"),
    ThinkFormat(
        ("openai_gptoss",), "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", TAGS
    ),
)


def think_format(parser: str, template_source: str) -> ThinkFormat | None:
    for form in THINK_FORMATS:
        is_mentioned = form.start in template_source or form.end in template_source
        if parser in form.names or (parser == "auto" and is_mentioned):
            return replace(form, wraps_answer=ANSWER_TAGS[0] in template_source)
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
    wraps_answer: bool = False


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


class AnswerUnwrapper:
    """Takes `ANSWER_TAGS` off an answer that begins with the first of them."""

    def __init__(self) -> None:
        self._end = Words(ANSWER_TAGS[1:])
        self._is_wrapped: bool | None = None
        self._held = ""

    def push(self, text: str, is_last: bool) -> str:
        text, self._held = self._held + text, ""
        if self._is_wrapped is None:
            start = text.lstrip()
            if start.startswith(ANSWER_TAGS[0]):
                text, self._is_wrapped = start.removeprefix(ANSWER_TAGS[0]), True
            elif ANSWER_TAGS[0].startswith(start) and not is_last:
                text, self._held = "", text
            else:
                self._is_wrapped = False
        if not self._is_wrapped:
            return text
        if end := self._end.find(text):
            self._is_wrapped = False
            return text[: end.start] + text[end.end :]
        decided = len(text) if is_last else self._end.undecided_from(text)
        self._held = text[decided:]
        return text[:decided]
