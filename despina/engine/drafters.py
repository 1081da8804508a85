"""Drafters that copy from text at hand: the request's own tokens, or a reference."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass

from despina.engine.request import Drafter, Sequence

_ITEM_BYTES = array("i").itemsize
#: The context that is looked up, longest first. Fewer than three tokens match mostly by chance.
_MATCH_LENGTHS = (12, 6, 3)
_LOOKUP_WINDOW = 16384
_FIRST_DRAFT_LENGTH = 3
_MAX_REST_TOKENS = 16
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


class OwnTokens:
    """Continues the way the prompt or the reply went the last time it read like this."""

    def propose(self, sequence: Sequence, max_tokens: int) -> list[int]:
        token_ids = sequence.token_ids
        # Reversed, so that the first match is the latest one.
        backwards = _Haystack(token_ids[-2:-_LOOKUP_WINDOW:-1])
        for context in _contexts(token_ids):
            if (found := backwards.after_first(context[::-1])) is not None:
                period = found - len(context) + 1
                # A match close behind is a loop, which goes on past the end of the text.
                return [token_ids[index % period - period] for index in range(max_tokens)]
        return []


class Reference:
    """Continues from wherever the reply's latest tokens occur in a reference."""

    def __init__(self, token_ids: list[int]) -> None:
        self._token_ids = token_ids
        self._haystack = _Haystack(token_ids)

    def propose(self, sequence: Sequence, max_tokens: int) -> list[int]:
        output_ids = sequence.output_ids
        # A reply that has only just begun is too short for any of the usual contexts.
        for context in list(_contexts(output_ids)) or [output_ids]:
            if (found := self._haystack.after_first(context)) is not None:
                return self._token_ids[found : found + max_tokens]
        return []


class EditCursor:
    """Walks through a reference in step with the reply, and rejoins it after each edit."""

    def __init__(self, token_ids: list[int]) -> None:
        self._token_ids = token_ids
        self._haystack = _Haystack(token_ids)
        self._cursors: dict[int, _Cursor] = {}

    def propose(self, sequence: Sequence, max_tokens: int) -> list[int]:
        cursor = self._cursors.setdefault(sequence.choice, _Cursor())
        while cursor.num_read < len(sequence.output_ids):
            cursor.num_read += 1
            self._follow(cursor, sequence.output_ids[max(0, cursor.num_read - 3) : cursor.num_read])
        return self._token_ids[cursor.at : cursor.at + max_tokens] if cursor.in_step else []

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


@dataclass(slots=True)
class _Form:
    """How well one choice's drafts have been doing."""

    length: int = _FIRST_DRAFT_LENGTH
    num_misses: int = 0
    resume_at: int = 0
    drafted_at: int = 0
    num_drafted: int = 0


class Paced:
    """Asks drafters in turn, for more while they are right, and rests while they are wrong."""

    def __init__(self, drafters: list[Drafter], max_length: int) -> None:
        self._drafters = drafters
        self._max_length = max_length
        self._forms: dict[int, _Form] = {}

    def propose(self, sequence: Sequence, max_tokens: int) -> list[int]:
        form = self._forms.setdefault(sequence.choice, _Form())
        position = len(sequence.token_ids)
        if form.num_drafted:
            self._learn(form, position)
        if position < form.resume_at:
            return []
        length = min(max_tokens, form.length, self._max_length)
        drafts = (drafter.propose(sequence, length) for drafter in self._drafters)
        draft = next(filter(None, drafts), [])
        form.drafted_at, form.num_drafted = position, len(draft)
        return draft

    def _learn(self, form: _Form, position: int) -> None:
        num_accepted = position - form.drafted_at - 1
        if num_accepted >= form.num_drafted:
            form.length = min(2 * form.length + 1, self._max_length)
        else:
            form.length = max(_FIRST_DRAFT_LENGTH, (form.length + num_accepted) // 2)
        form.num_misses = 0 if num_accepted > 0 else form.num_misses + 1
        form.resume_at = position + min(2**form.num_misses // 2, _MAX_REST_TOKENS)
        form.num_drafted = 0
