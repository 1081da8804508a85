"""Harmony's headers, which part gpt-oss's reply into messages and give each a channel.

The model writes them freely, as in `<|channel|>final json<|message|>`. So a header is whatever
stands between one of the tags and `<|message|>`.
"""

import re

from despina.text.patterns import one_of
from despina.text.stops import Words

_MESSAGE = "<|message|>"
TAGS = ("<|end|>", "<|start|>", "<|channel|>", "<|constrain|>", _MESSAGE)
#: The header before an answer in a given format.
FINAL_PATTERN = r"<\|channel\|>final( ?(<\|constrain\|>)? ?(json|JSON))?<\|message\|>"

_MAX_HEADER_CHARS = 200
_TAGS = Words(TAGS)
_WORDS = ("assistant", "analysis", "commentary", "final", "json")
#: Where `<|message|>` is missing, the header ends with the last word that is known to be one's.
_UNCLOSED = re.compile(f"(?:{one_of(TAGS)}(?: ?{one_of(_WORDS)})* ?)+")


class HeaderFilter:
    """Takes the headers out, and tells the analysis channel from the others."""

    def __init__(self) -> None:
        self._held = ""
        self._is_analysis = False

    def push(self, text: str, is_last: bool) -> tuple[str, str]:
        """The reasoning and the answer that this text adds."""
        self._held += text
        reasoning = answer = ""
        while True:
            tag = _TAGS.find(self._held)
            undecided = len(self._held) if is_last else _TAGS.undecided_from(self._held)
            message = self._take(tag.start if tag else undecided)
            if self._is_analysis:
                reasoning += message
            else:
                answer += message
            if not (tag and (header := self._take_header(is_last))):
                return reasoning, answer
            self._is_analysis = "<|channel|>analysis" in header

    def _take_header(self, is_last: bool) -> str:
        """Empty while more of it may come."""
        start = self._held[:_MAX_HEADER_CHARS]
        if _MESSAGE in start:
            return self._take(start.index(_MESSAGE) + len(_MESSAGE))
        if not is_last and len(start) < _MAX_HEADER_CHARS:
            return ""
        known = _UNCLOSED.match(start)
        assert known
        is_cut_short = Words(_WORDS).could_follow(start[known.end() :])
        return self._take(len(start) if is_cut_short else known.end())

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken
