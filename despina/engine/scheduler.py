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
from despina.kv_cache.manager import BlockManager
from despina.protocol.replies import Totals
from despina.protocol.step import Span, embeds_within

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

    def token_budget(self, num_streaming: int) -> int:
        if self.max_num_batched_tokens is not None:
            return self.max_num_batched_tokens
        if not num_streaming:
            return _TOKENS_WHEN_NONE_STREAM
        base = _TOKENS_FOR_EACH_CHEAP_ONE * self.cheap_tokens
        return base + _TOKENS_FOR_EACH_STREAM * num_streaming


class ScheduledSequence(NamedTuple):
    sequence: Sequence
    span: Span


class Scheduler:
    def __init__(self, blocks: BlockManager, limits: StepLimits, totals: Totals) -> None:
        self._blocks = blocks
        self._limits = limits
        self._totals = totals
        self._serials = itertools.count()
        # Both in order of rank. A running sequence has blocks, and a waiting one has none.
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []

    def add(self, request: Request) -> None:
        serial = next(self._serials)
        is_scored = request.prompt_alternatives is not None
        sequence = Sequence(
            request,
            SchedulingKey(request.priority, serial, serial),
            request.prompt_ids.copy(),
            next_output=0 if is_scored else len(request.prompt_ids) - 1,
        )
        request.sequences.append(sequence)
        insort(self.waiting, sequence, key=_in_order)

    def fork(self, parent: Sequence) -> Sequence:
        child = Sequence(
            parent.request,
            parent.scheduling_key._replace(sequence_serial=next(self._serials)),
            parent.token_ids.copy(),
            parent.next_output,
            parent.output_ids.copy(),
        )
        self._blocks.share(parent, child)
        parent.request.sequences.append(child)
        insort(self._queue_of(child), child, key=_in_order)
        return child

    def retire(self, sequence: Sequence) -> None:
        self._queue_of(sequence).remove(sequence)
        sequence.request.sequences.remove(sequence)
        self._blocks.release(sequence)

    def admit(self, sequence: Sequence) -> bool:
        """Makes a waiting sequence a running one, if the pool has room for it as it is."""
        if not self._blocks.admit(sequence):
            return False
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=_in_order)

        stats = sequence.request.stats
        if not stats.was_admitted:
            stats.was_admitted = True
            stats.cached_tokens = sequence.num_computed_tokens
            self._totals.prompt_tokens += len(sequence.token_ids)
            self._totals.prefix_cache_queries += len(sequence.token_ids)
            self._totals.prefix_cache_hits += sequence.num_computed_tokens
        stats.recomputed_tokens += max(0, sequence.num_lost_tokens - sequence.num_computed_tokens)
        return True

    def schedule(self) -> list[ScheduledSequence]:
        """Plans a step, and takes the blocks that it will write to."""
        budget = self._limits.token_budget(sum(each.is_decoding for each in self.running))
        num_seats = min(budget, self._limits.max_num_seqs)
        seated = self._seat_running(num_seats)

        # Everyone seated is sure of one token, so a long prompt never silences a stream.
        num_spare = budget - len(seated)
        turns, unserved, newcomer = [], deque(seated), self._next_waiting()
        # The spare tokens go by rank, so an urgent newcomer passes a prompt that is under way.
        while True:
            has_room = num_spare > 0 and len(seated) < num_seats
            if (
                newcomer
                and has_room
                and not (unserved and unserved[0].scheduling_key < newcomer.scheduling_key)
            ):
                if not self._make_room(newcomer, self.admit, seated):
                    newcomer = None  # Nobody behind it may pass it.
                    continue
                seated.append(newcomer)
                turns.append(self._take_turn(newcomer, num_spare))
                num_spare -= len(turns[-1].span.token_ids)
                newcomer = self._next_waiting()
            elif unserved:
                turns.append(self._take_turn(unserved.popleft(), 1 + num_spare))
                num_spare -= len(turns[-1].span.token_ids) - 1
            else:
                return turns

    def _seat_running(self, num_seats: int) -> list[Sequence]:
        seated: list[Sequence] = []
        # Preemption only removes sequences behind the current one, so the walk stays valid.
        for sequence in self.running:
            if len(seated) == num_seats:
                break
            if sequence.is_ready and self._make_room(sequence, self._grow, seated):
                seated.append(sequence)
        return seated

    def _next_waiting(self) -> Sequence | None:
        return next((each for each in self.waiting if each.is_ready), None)

    def _grow(self, sequence: Sequence) -> bool:
        return self._blocks.grow(sequence, len(sequence.token_ids))

    def _make_room(
        self, sequence: Sequence, take_blocks: Callable[[Sequence], bool], seated: list[Sequence]
    ) -> bool:
        """Preempts from the back until the blocks can be had. The first in rank always gets on."""
        while not take_blocks(sequence):
            victim = next((each for each in reversed(self.running) if each not in seated), None)
            if victim is None or victim.scheduling_key <= sequence.scheduling_key:
                return False
            self._preempt(victim)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        sequence.num_lost_tokens = sequence.num_computed_tokens
        sequence.draft_ids = []
        self.running.remove(sequence)
        self._blocks.release(sequence)
        insort(self.waiting, sequence, key=_in_order)
        sequence.request.stats.preemptions += 1
        self._totals.preemptions += 1

    def _take_turn(self, sequence: Sequence, max_tokens: int) -> ScheduledSequence:
        start = sequence.num_computed_tokens
        token_ids = sequence.token_ids[start : start + max_tokens]
        draft_ids = sequence.draft_ids[: max_tokens - len(token_ids)]
        # A guess is never worth a preemption.
        if draft_ids and not self._blocks.grow(sequence, len(sequence.token_ids) + len(draft_ids)):
            draft_ids = []
        sequence.draft_ids = draft_ids
        token_ids += draft_ids
        request, end = sequence.request, start + len(token_ids)
        num_outputs = max(0, end - sequence.next_output)
        prompt_embeds = embeds_within(request.prompt_embeds, start, end)
        span = Span(
            token_ids, start, sequence.block_table, num_outputs, request.adapter, prompt_embeds
        )
        return ScheduledSequence(sequence, span)

    def _queue_of(self, sequence: Sequence) -> list[Sequence]:
        return self.running if sequence.block_table else self.waiting
