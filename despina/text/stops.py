"""Finds strings in text that arrives bit by bit, and runs of ids among tokens that do."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Match:
    word: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.word)


class Words:
    """Strings to look out for: a request's stops, or a format's markers."""

    def __init__(self, words: Iterable[str]) -> None:
        self._sorted = sorted(set(words))
        self._longest = max(map(len, self._sorted), default=0)

    def find(self, text: str, num_seen: int = 0) -> Match | None:
        """The first word to be completed after `num_seen` characters.

        Going by where words end gives the same match however the text was cut into tokens.
        """
        matches = [
            Match(word, start)
            for word in self._sorted
            if word in text and (start := text.find(word, max(0, num_seen - len(word) + 1))) >= 0
        ]
        return min(matches, key=lambda match: (match.end, match.start), default=None)

    def undecided_from(self, text: str) -> int:
        """Where the longest ending of `text` starts that could still grow into a word."""
        for start in range(max(0, len(text) - self._longest + 1), len(text)):
            if self.could_follow(text[start:]):
                return start
        return len(text)

    def could_follow(self, text: str) -> bool:
        """Whether more text could turn `text` into a word."""
        following = bisect_right(self._sorted, text)
        return following < len(self._sorted) and self._sorted[following].startswith(text)


class StopFilter:
    """Passes a reply's text on up to the first stop, holding back only what may begin one."""

    def __init__(self, stops: Words, include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._tail = ""
        # One for each character of the tail: itself, or "" if it is hidden or already passed on.
        self._shown: list[str] = []

    def push(self, text: str, hidden: bool, may_stop: bool) -> tuple[str, str | None]:
        """The text to show and the stop that matched. Hidden text can match but never shows."""
        num_seen = len(self._tail)
        self._tail += text
        self._shown += [""] * len(text) if hidden else text
        if may_stop and (match := self._stops.find(self._tail, num_seen)):
            del self._shown[match.end if self._include_stop else match.start :]
            return self.flush(), match.word
        decided = self._stops.undecided_from(self._tail)
        self._tail = self._tail[decided:]
        if self._include_stop:
            passed, self._shown = self._shown, [""] * len(self._tail)
        else:
            passed, self._shown = self._shown[:decided], self._shown[decided:]
        return "".join(passed), None

    def flush(self) -> str:
        text = "".join(self._shown)
        self._tail, self._shown = "", []
        return text


def as_words(phrases: list[list[int]]) -> Words:
    """Each token id is taken as a character."""
    return Words("".join(map(chr, phrase)) for phrase in phrases)


class TokenStops:
    """Follows one choice, and holds back the tokens that could still become a stop."""

    def __init__(self, phrases: Words) -> None:
        self._phrases = phrases
        self._held = ""

    @property
    def held(self) -> list[int]:
        return list(map(ord, self._held))

    def push(self, token_id: int, may_stop: bool) -> tuple[list[int], bool]:
        """The tokens that are now safe to show, and whether `held` is a whole stop."""
        tail = self._held + chr(token_id)
        stop = self._phrases.find(tail, len(self._held)) if may_stop else None
        num_safe = stop.start if stop else self._phrases.undecided_from(tail)
        self._held = tail[num_safe:]
        return list(map(ord, tail[:num_safe])), stop is not None
