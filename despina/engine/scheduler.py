"""Decides whose tokens run in a step.

There is no prefill phase or decode phase. Each sequence's computed count catches up with its
token count under one token budget, so a chunk of a prompt, a recompute after preemption and a
draft to verify are all the same case.
"""

import itertools
from bisect import insort
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from despina.engine.request import Request, SchedulingKey, Sequence
from despina.kv_cache.manager import KvCacheManager
from despina.protocol.replies import Totals
from despina.protocol.step import Cuts, Span, joint_across

# The default budget. A lone prompt takes big steps. While replies stream, a step may grow only
# in proportion to what it costs anyway, the weights and the streams, so that they keep their pace.
_TOKENS_WHEN_NONE_STREAM = 512
_TOKENS_FOR_EACH_CHEAP_ONE = 2
_TOKENS_FOR_EACH_STREAM = 4

_in_order = attrgetter("scheduling_key")


@dataclass(frozen=True, slots=True)
class StepLimits:
    max_num_seqs: int
    max_num_batched_tokens: int | None
    cheap_tokens: int
    #: The length of every draft. Unset: whatever is measured to pay.
    draft_tokens: int | None = None
    #: The runner is an `IsolatedRunner`.
    is_isolated: bool = False

    @property
    def max_span_tokens(self) -> int:
        """The most that one sequence ever gets in a step."""
        return self.max_num_batched_tokens or _TOKENS_WHEN_NONE_STREAM

    def token_budget(self, num_streaming: int, num_drafted: int) -> int:
        if self.max_num_batched_tokens is not None or not num_streaming:
            return self.max_span_tokens
        base = _TOKENS_FOR_EACH_CHEAP_ONE * self.cheap_tokens
        return base + _TOKENS_FOR_EACH_STREAM * num_streaming + num_drafted


class ScheduledSequence(NamedTuple):
    sequence: Sequence
    span: Span


class Scheduler:
    def __init__(self, kv_cache: KvCacheManager, limits: StepLimits, totals: Totals) -> None:
        self._kv_cache = kv_cache
        self._limits = limits
        self._totals = totals
        self._serials = itertools.count()
        # Both in order of their keys. A running sequence has blocks, and a waiting one has none.
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []

    def add(self, request: Request) -> None:
        if self._limits.is_isolated:
            request.cuts = Cuts(request.first_output, len(request.prompt_ids))
        serial = next(self._serials)
        sequence = Sequence(
            request,
            request.prompt_ids.copy(),
            next_output=request.first_output,
            scheduling_key=SchedulingKey(request.priority, serial, serial),
        )
        request.sequences.append(sequence)
        insort(self.waiting, sequence, key=_in_order)
        self._request_embeds(sequence)

    def fork(self, parent: Sequence) -> Sequence:
        child = Sequence(
            parent.request,
            parent.token_ids.copy(),
            parent.next_output,
            scheduling_key=parent.scheduling_key._replace(sequence_serial=next(self._serials)),
            output_ids=parent.output_ids.copy(),
        )
        self._kv_cache.share(parent, child)
        parent.request.sequences.append(child)
        insort(self._queue_of(child), child, key=_in_order)
        return child

    def retire(self, sequence: Sequence) -> None:
        self._queue_of(sequence).remove(sequence)
        sequence.request.sequences.remove(sequence)
        if sequence.awaited:
            sequence.awaited.cancel()
        self._kv_cache.release(sequence)

    def preempt_all(self) -> None:
        while self.running:
            self._preempt(self.running[-1])

    def schedule(self) -> list[ScheduledSequence]:
        """Plans a step, and takes the blocks that it will write to."""
        streaming = [each for each in self.running if each.is_decoding]
        num_drafted = sum(len(each.draft_ids) for each in streaming)
        budget = self._limits.token_budget(len(streaming), num_drafted)
        num_seats = min(budget, self._limits.max_num_seqs)

        scheduled: list[ScheduledSequence] = []
        unserved, newcomer = self._seat_running(num_seats), self._next_waiting()
        # Everyone seated is sure of one token, so a long prompt never silences a stream. The
        # spare tokens go in order, so an urgent newcomer passes a prompt that is under way.
        while True:
            num_spare = budget - len(unserved)
            has_seat = num_spare > 0 and len(scheduled) + len(unserved) < num_seats
            if newcomer and has_seat and not (unserved and _is_ahead(unserved[0], newcomer)):
                if self._request_embeds(newcomer):
                    newcomer = self._next_waiting()
                    continue
                is_admitted = self._make_room(newcomer, self._admit)
                seated = (newcomer, *unserved)
                unserved = deque(each for each in seated if each.is_admitted and each.is_ready)
                newcomer = self._next_waiting() if is_admitted else None  # Nobody may pass it.
            elif unserved:
                sequence = unserved.popleft()
                # Tokens that see each other may overdraw the budget, but only once in a step.
                if num_spare >= 0 or not _stands_at_joint_tokens(sequence):
                    scheduled.append(self._schedule_span(sequence, 1 + num_spare))
                    budget -= len(scheduled[-1].span.token_ids)
            else:
                return scheduled

    def _seat_running(self, num_seats: int) -> deque[Sequence]:
        seated: deque[Sequence] = deque()
        # Preemption only removes sequences behind the current one, so the walk stays valid.
        for sequence in self.running:
            if len(seated) == num_seats:
                break
            if sequence.is_ready and self._make_room(sequence, self._grow):
                seated.append(sequence)
        return seated

    def _next_waiting(self) -> Sequence | None:
        return next((each for each in self.waiting if each.is_ready), None)

    def _request_embeds(self, sequence: Sequence) -> bool:
        """True if it must wait for rows. It does so without blocks, and others may pass it."""
        request = sequence.request
        missing = [each for each in request.prompt_embeds if each.rows is None]
        if not missing or (cached := self._kv_cache.cached_tokens(sequence)) >= missing[-1].end:
            return False
        assert request.embed_from
        request.embedding = request.embed_from(cached)
        return True

    def _admit(self, sequence: Sequence) -> bool:
        if not self._kv_cache.admit(sequence):
            return False
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_in_order)

        stats = sequence.request.stats
        if not stats.was_admitted:
            stats.was_admitted = True
            stats.cached_tokens = stats.processed_tokens = sequence.num_computed_tokens
            self._totals.prompt_tokens += sequence.num_computed_tokens
            self._totals.prefix_cache_queries += len(sequence.token_ids)
            self._totals.prefix_cache_hits += sequence.num_computed_tokens
        return True

    def _grow(self, sequence: Sequence) -> bool:
        return self._kv_cache.grow(sequence, len(sequence.token_ids))

    def _make_room(self, sequence: Sequence, take_room: Callable[[Sequence], bool]) -> bool:
        """Preempts from the back until there is room. The first in order always gets on."""
        while not take_room(sequence):
            behind = [each for each in self.running if _is_ahead(sequence, each)]
            if not behind:
                return False
            if not (sequence.is_admitted or self._kv_cache.could_admit(sequence, without=behind)):
                return False
            self._preempt(behind[-1])
        return True

    def _preempt(self, sequence: Sequence) -> None:
        sequence.num_lost_tokens = max(sequence.num_lost_tokens, sequence.num_computed_tokens)
        sequence.draft_ids = []
        self.running.remove(sequence)
        self._kv_cache.release(sequence)
        insort(self.waiting, sequence, key=_in_order)
        sequence.request.stats.preemptions += 1
        self._totals.preemptions += 1

    def _schedule_span(self, sequence: Sequence, max_tokens: int) -> ScheduledSequence:
        start = sequence.num_computed_tokens
        max_tokens = min(max(1, max_tokens), self._limits.max_span_tokens)
        if (cuts := sequence.request.cuts) and start + max_tokens < cuts.prompt_end:
            # Whole blocks, even if that overdraws the budget.
            size = self._kv_cache.layout.block_size
            max_tokens = min(max(1, max_tokens // size) * size, cuts.prompt_end - start)
        if joint := joint_across(sequence.request.prompt_embeds, start + max_tokens):
            max_tokens = (joint.start if joint.start > start else joint.end) - start
        token_ids = sequence.token_ids[start : start + max_tokens]
        num_lost = max(0, sequence.num_lost_tokens - start)
        sequence.request.stats.recomputed_tokens += min(num_lost, len(token_ids))
        draft_ids = sequence.draft_ids[: max_tokens - len(token_ids)]
        # A guess is never worth a preemption.
        while draft_ids and not self._kv_cache.grow(sequence, start + 1 + len(draft_ids)):
            draft_ids.pop()
        sequence.draft_ids = draft_ids
        token_ids += draft_ids
        num_outputs = max(0, start + len(token_ids) - sequence.next_output)
        return ScheduledSequence(sequence, self._kv_cache.prepare(sequence, token_ids, num_outputs))

    def _queue_of(self, sequence: Sequence) -> list[Sequence]:
        return self.running if sequence.is_admitted else self.waiting


def _stands_at_joint_tokens(sequence: Sequence) -> bool:
    return bool(joint_across(sequence.request.prompt_embeds, sequence.num_computed_tokens + 1))


def _is_ahead(sequence: Sequence, other: Sequence) -> bool:
    return sequence.scheduling_key < other.scheduling_key
