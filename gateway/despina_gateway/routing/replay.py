"""Checks a second run of a generation against what the client already has, and passes on the rest.

Drafts and batching cut two runs into different deltas. So each field of a choice is compared as
one sequence, of which only a length and a hash are kept.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from despina.errors import ErrorCode, RequestError
from despina.protocol.events import Accepted, Delta, Done, PromptProgress, PromptScores, ScoredToken

Event = Accepted | PromptProgress | PromptScores | Delta | Done


def _spell(items: Sequence[Any]) -> str:
    return "".join(f"{item!r}," for item in items)


def _spell_scores(tokens: Sequence[ScoredToken]) -> str:
    return _spell([(each.token_id, each.logprob) for t in tokens for each in (t, *t.top)])


#: The fields of a delta that add up, and how each is hashed. No cut may change the spelling.
_FIELDS: dict[str, Callable[[Any], str]] = {
    "token_ids": _spell,
    "text": str,
    "reasoning": str,
    "tool_calls": _spell,
    "segments": _spell,
    "logprobs": _spell_scores,
    "softmax_probs": _spell,
}


class _Tally:
    """What one run has said of one choice."""

    def __init__(self) -> None:
        self.lengths = dict.fromkeys(_FIELDS, 0)
        self.ending: tuple[str, str | int | None] | None = None
        self._hashes = {name: hashlib.sha256() for name in _FIELDS}

    def add(self, name: str, items: Sequence[Any]) -> None:
        self.lengths[name] += len(items)
        self._hashes[name].update(_FIELDS[name](items).encode())

    def matches(self, other: "_Tally") -> bool:
        return all(self._hashes[name].digest() == other._hashes[name].digest() for name in _FIELDS)


class Replay:
    """Every event of every run goes through `news`. `Accepted` begins a run."""

    def __init__(self, is_incremental: bool) -> None:
        # Text that is sent whole each time needs no cutting, and its tokens vouch for it.
        self._fields = [name for name in _FIELDS if is_incremental or name != "text"]
        self._preamble: dict[str, bytes] = {}
        self._sent: defaultdict[int, _Tally] = defaultdict(_Tally)
        #: The present run of each choice that has yet to catch up.
        self._behind: dict[int, _Tally] = {}

    def news(self, event: Event) -> Event | None:
        """The part that the client lacks. Raises if the rest is not what it was sent."""
        if isinstance(event, Delta):
            delta = self._catch_up(event) if event.choice in self._behind else event
            return delta and self._record(delta)
        if isinstance(event, PromptProgress):
            return None if self._sent else event  # It is no news once the reply has begun.
        if isinstance(event, Done):
            _require(not self._behind)
            return event
        if isinstance(event, Accepted):
            self._behind = {choice: _Tally() for choice in self._sent}
        return self._once(event)

    def _once(self, event: Accepted | PromptScores) -> Event | None:
        digest = hashlib.sha256(event.model_dump_json(exclude={"id"}).encode()).digest()
        is_new = event.type not in self._preamble
        _require(self._preamble.setdefault(event.type, digest) == digest)
        return event if is_new else None

    def _record(self, delta: Delta) -> Delta:
        sent = self._sent[delta.choice]
        for name in self._fields:
            if items := getattr(delta, name):
                sent.add(name, items)
        sent.ending = _ending(delta)
        return delta

    def _catch_up(self, delta: Delta) -> Delta | None:
        sent, run = self._sent[delta.choice], self._behind[delta.choice]
        rest = {}
        for name in self._fields:
            if items := getattr(delta, name):
                num_known = sent.lengths[name] - run.lengths[name]
                run.add(name, items[:num_known])
                rest[name] = items[num_known:]
        has_more = any(rest.values())
        if not has_more and not delta.finish_reason:
            return None
        _require(run.matches(sent))
        del self._behind[delta.choice]
        if sent.ending:
            _require(not has_more and _ending(delta) == sent.ending)
            return None
        return delta.model_copy(update=rest)


def _ending(delta: Delta) -> tuple[str, str | int | None] | None:
    return (delta.finish_reason, delta.stop_reason) if delta.finish_reason else None


def _require(is_same: bool) -> None:
    if not is_same:
        raise RequestError(
            ErrorCode.UNAVAILABLE,
            "The reply's decoder was lost, and another gave a different answer, so it cannot be "
            "continued. Send the request again. Replicas agree only if their model, settings, "
            "release and CPU type do.",
        )
