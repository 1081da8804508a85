"""Drafters that copy from text at hand: the request's own tokens, or a reference."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle

from despina.engine.request import Guess, Offer, Sequence

_ITEM_BYTES = array("i").itemsize
#: The context that is looked up, longest first. Fewer than three tokens match mostly by chance.
_MATCH_LENGTHS = (12, 6, 3)
_LOOKUP_WINDOW = 16384
#: How far past its cursor an edit is expected to rejoin the reference.
_REJOIN_WINDOW = 32


class _Haystack:
    """Token ids as bytes, so that searching them runs at the speed of `bytes.find`."""

    def __init__(self, token_ids: list[int]) -> None:
        self._bytes = array("i", token_ids).tobytes()

    def after_first(self, run: list[int], start: int = 0, end: int | None = None) -> int | None:
        """The index that follows the first place where `run` lies within [start, end)."""
        needle = array("i", run).tobytes()
        at, stop = start * _ITEM_BYTES, None if end is None else end * _ITEM_BYTES
        while (at := self._bytes.find(needle, at, stop)) >= 0:
            if at % _ITEM_BYTES == 0:
                return at // _ITEM_BYTES + len(run)
            at += 1
        return None


def _contexts(token_ids: list[int]) -> Iterator[list[int]]:
    return (token_ids[-length:] for length in _MATCH_LENGTHS if length <= len(token_ids))


class CopyingDrafter(ABC):
    """It has no batch to run, so it guesses for each sequence by itself."""

    @abstractmethod
    def guess(self, sequence: Sequence) -> Iterator[Guess]: ...

    def propose(self, sequences: list[Sequence], offer: Offer) -> None:
        sources = {each: self.guess(each) for each in sequences}
        while sequences:
            guesses = {each: next(sources[each], None) for each in sequences}
            sequences = offer({each: guess for each, guess in guesses.items() if guess})


class OwnTokens(CopyingDrafter):
    """Continues the way the prompt or the reply went the last time it read like this."""

    def __init__(self, is_strict: bool = False) -> None:
        """A strict one takes only the longest match, since a model would guess the rest better."""
        self._shortest = _MATCH_LENGTHS[0] if is_strict else 0

    def guess(self, sequence: Sequence) -> Iterator[Guess]:
        token_ids = sequence.token_ids
        # Reversed, so that the first match is the latest one.
        backwards = _Haystack(token_ids[-2:-_LOOKUP_WINDOW:-1])
        for context in _contexts(token_ids):
            if len(context) < self._shortest:
                return
            if (found := backwards.after_first(context[::-1])) is not None:
                period = found - len(context) + 1
                # A match close behind is a loop, which goes on past the end of the text.
                yield from map(Guess, cycle(token_ids[-period:]))


class Reference(CopyingDrafter):
    """Continues from wherever the reply's latest tokens occur in a reference."""

    def __init__(self, token_ids: list[int]) -> None:
        self._token_ids = token_ids
        self._haystack = _Haystack(token_ids)

    def guess(self, sequence: Sequence) -> Iterator[Guess]:
        output_ids = sequence.output_ids
        # A reply that has only just begun is too short for any of the usual contexts.
        for context in list(_contexts(output_ids)) or [output_ids]:
            if (found := self._haystack.after_first(context)) is not None:
                yield from map(Guess, self._token_ids[found:])
                return


class EditCursor(CopyingDrafter):
    """Walks through a reference in step with the reply, and rejoins it after each edit."""

    def __init__(self, token_ids: list[int]) -> None:
        self._token_ids = token_ids
        self._haystack = _Haystack(token_ids)
        self._cursors: dict[int, _Cursor] = {}

    def guess(self, sequence: Sequence) -> Iterator[Guess]:
        cursor = self._cursors.setdefault(sequence.choice, _Cursor())
        while cursor.num_read < len(sequence.output_ids):
            cursor.num_read += 1
            self._follow(cursor, sequence.output_ids[max(0, cursor.num_read - 3) : cursor.num_read])
        if cursor.in_step:
            yield from map(Guess, self._token_ids[cursor.at :])

    def _follow(self, cursor: "_Cursor", latest: list[int]) -> None:
        find, at = self._haystack.after_first, cursor.at
        found = (
            find(latest[-1:], at, at + 1)
            or find(latest[-2:], at, at + _REJOIN_WINDOW)
            or (find(latest, at) or find(latest) if len(latest) == 3 else None)
        )
        cursor.in_step = found is not None
        cursor.at = found or at


@dataclass(slots=True)
class _Cursor:
    at: int = 0
    num_read: int = 0
    in_step: bool = True
