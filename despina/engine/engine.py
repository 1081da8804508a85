"""The engine: submit requests, then call `step` for their events. One thread drives it."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import repeat

from despina.engine.beams import BeamSearch
from despina.engine.events import Ended, EngineEvent, PromptAdvanced, PromptScored, TokenChosen
from despina.engine.pacing import DraftPacer
from despina.engine.rate import Rate
from despina.engine.request import Request, Row, Sequence
from despina.engine.scheduler import ScheduledSequence, Scheduler, StepLimits
from despina.engine.scores import score_tokens
from despina.engine.sharing import Patience, affordable_draws, over_their_share
from despina.engine.trace import StepRecord
from despina.errors import RequestError, as_request_error, cancelled, invalid
from despina.kv_cache.manager import KvCacheManager
from despina.protocol.replies import Totals
from despina.protocol.step import StepPlan, StepResult
from despina.runners.interface import Runner

Outcome = list[Row] | Exception

_NUM_TRACED_STEPS = 1024


class Engine:
    def __init__(
        self, runner: Runner, kv_cache: KvCacheManager, limits: StepLimits, vocab_size: int
    ) -> None:
        """Logits beyond `vocab_size` are padding, and are never looked at."""
        self.kv_cache = kv_cache
        self.totals = Totals()
        self.scheduler = Scheduler(kv_cache, limits, self.totals)
        self.recent_steps: deque[StepRecord] = deque(maxlen=_NUM_TRACED_STEPS)
        self.token_rate = Rate()
        #: The last step found nothing to run, and so will the next unless something is changed.
        self.is_blocked = False
        #: Called from another thread, when a sequence that sat out for it can go on.
        self.on_ready: Callable[[], None] = lambda: None
        self._patience = Patience(lambda: self.on_ready())
        self._runner = runner
        self._pacer = DraftPacer(limits.draft_tokens, self.totals)
        self._vocab_size = vocab_size

    @property
    def has_requests(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    @property
    def is_broken(self) -> bool:
        """Whether every step must fail from now on."""
        return False

    def submit(self, request: Request) -> None:
        length = len(request.prompt_ids)
        width = request.search.width if isinstance(request.search, BeamSearch) else 1
        if not (length and self.kv_cache.fits(length + request.max_tokens, width)):
            raise invalid("The prompt is empty, or it and its reply cannot fit in the KV pool.")
        self.scheduler.add(request)

    def cancel(self, request: Request) -> list[EngineEvent]:
        """Ends a request in whatever state it is. One that has ended is left alone."""
        return [self._end(request, cancelled())] if request.sequences else []

    def stop_choice(self, request: Request, choice: int) -> list[EngineEvent]:
        """Ends one choice for a reason that the engine cannot see, such as a stop string."""
        stopped = [each for each in request.sequences if each.choice == choice]
        for sequence in stopped:
            self.scheduler.retire(sequence)
        return [self._end(request)] if stopped and not request.sequences else []

    def step(self) -> list[EngineEvent]:
        started_at = time.monotonic()
        scheduled = self._schedule()
        self.is_blocked = not scheduled
        if not scheduled:
            return []
        names = names_of(scheduled)
        events = self._settle_all(scheduled, self._run(scheduled))
        self._record(scheduled, names, started_at)
        return events

    def _schedule(self) -> list[ScheduledSequence]:
        self.kv_cache.receive_loads()
        running = self.scheduler.running
        self._patience.wait_for(running + self.scheduler.waiting)
        streams = [each for each in running if each.is_decoding and each.is_ready]
        deferred = self._deferred(streams)
        for sequence in deferred:
            sequence.is_held = True
        self._pacer.propose([each for each in streams if each.is_ready])
        scheduled = self.scheduler.schedule()
        for sequence in deferred:
            sequence.is_held = False
        # With the pool full, perhaps only a deferred one can go on.
        return self.scheduler.schedule() if deferred and not scheduled else scheduled

    def _deferred(self, streams: list[Sequence]) -> list[Sequence]:
        """Of the streams that could run, those that are left for a later step."""
        return over_their_share(streams)

    def _run(self, scheduled: list[ScheduledSequence]) -> list[Outcome]:
        """Each sequence's rows. If the batch fails, each is run alone to find whose fault it is."""
        try:
            result = self._runner.run(plan_of(scheduled))
        except Exception as error:
            if len(scheduled) == 1:
                return [error]
            return [outcome for each in scheduled for outcome in self._run([each])]
        return self._share_out(scheduled, result)

    def _share_out(self, scheduled: list[ScheduledSequence], result: StepResult) -> list[Outcome]:
        extras = (result.hidden_states, result.routed_experts)
        columns = [repeat(None) if each is None else each for each in extras]
        rows = map(Row, (logits[: self._vocab_size] for logits in result.logits), *columns)
        return [[next(rows) for _ in range(each.span.num_outputs)] for each in scheduled]

    def _settle_all(
        self, scheduled: list[ScheduledSequence], outcomes: list[Outcome]
    ) -> list[EngineEvent]:
        return [
            event for each in zip(scheduled, outcomes, strict=True) for event in self._settle(*each)
        ]

    def _settle(self, scheduled: ScheduledSequence, outcome: Outcome) -> Iterator[EngineEvent]:
        """Applies a sequence's outcome. Whatever goes wrong ends its request and no other."""
        request = scheduled.sequence.request
        if not scheduled.sequence.is_admitted:
            return
        try:
            if isinstance(outcome, Exception):
                raise outcome
            yield from self._advance(scheduled, outcome)
        except Exception as error:
            yield self._end(request, as_request_error(error))
        else:
            if not request.sequences:
                yield self._end(request)

    def _advance(self, scheduled: ScheduledSequence, rows: list[Row]) -> Iterator[EngineEvent]:
        sequence, request = scheduled.sequence, scheduled.sequence.request
        draft_ids, sequence.draft_ids = deque(sequence.draft_ids), []
        sequence.num_computed_tokens += len(scheduled.span.token_ids) - len(draft_ids)
        request.stats.drafts_offered += len(draft_ids)
        self.totals.drafts_offered += len(draft_ids)

        num_processed = min(sequence.num_computed_tokens, len(request.prompt_ids))
        if (gain := num_processed - request.stats.processed_tokens) > 0:
            request.stats.processed_tokens = num_processed
            self.totals.prompt_tokens += gain
            if request.wants_progress:
                yield PromptAdvanced(request.id)

        num_scored = min(len(rows), len(request.prompt_ids) - 1 - sequence.next_output)
        if num_scored > 0:
            yield self._score_prompt(sequence, rows[:num_scored])
        for count, row in enumerate(rows[max(0, num_scored) :], start=1):
            yield from self._choose(sequence, row)
            # The next row stands only if the draft was the very token that has been drawn.
            if not (draft_ids and sequence.is_admitted):
                break
            if draft_ids.popleft() != sequence.token_ids[-1]:
                break
            self._patience.wait_for([sequence])
            if sequence.is_awaiting or count * len(request.sequences) >= affordable_draws(request):
                break
            sequence.num_computed_tokens += 1
            request.stats.drafts_accepted += 1
            self.totals.drafts_accepted += 1
        self.kv_cache.commit(sequence)

    def _score_prompt(self, sequence: Sequence, rows: list[Row]) -> PromptScored:
        request, scores = sequence.request, []
        for row in rows:
            sequence.next_output += 1
            if request.prompt_alternatives is not None:
                token_id = sequence.token_ids[sequence.next_output]
                scores += score_tokens(row.logits, [token_id], request.prompt_alternatives)
        routes = [row.routes for row in rows if row.routes is not None]
        return PromptScored(request.id, scores, routes)

    def _choose(self, sequence: Sequence, row: Row) -> list[TokenChosen]:
        sequence.next_output += 1
        if not sequence.request.max_tokens:
            self.scheduler.retire(sequence)
            return []
        began_at = time.thread_time()
        tokens = sequence.request.search.advance(sequence, row, self.scheduler)
        sequence.request.stats.draw_seconds = (time.thread_time() - began_at) / max(1, len(tokens))
        self.totals.generation_tokens += len(tokens)
        self.token_rate.add(len(tokens), time.monotonic())
        return tokens

    def _end(self, request: Request, error: RequestError | None = None) -> Ended:
        for sequence in request.sequences.copy():
            self.scheduler.retire(sequence)
        return Ended(request.id, error)

    def _record(
        self, scheduled: list[ScheduledSequence], names: list[str], started_at: float
    ) -> None:
        step = StepRecord("step", started_at, time.monotonic())
        shares: dict[Request, StepRecord] = {}
        for (sequence, span), name in zip(scheduled, names, strict=True):
            share = shares.get(sequence.request) or step._replace(name=name)
            shares[sequence.request] = share.counting(len(span.token_ids))
            step = step.counting(len(span.token_ids))
        for request, share in shares.items():
            request.stats.add_step(share)
        self.recent_steps.append(step)
        self.totals.steps += 1
        self._patience.renew(step.ended_at - started_at)
        self._pacer.learn(step.ended_at - started_at, names.count("decode"), "prefill" in names)


def plan_of(scheduled: list[ScheduledSequence]) -> StepPlan:
    wants_hidden_states = any(each.sequence.request.wants_hidden_states for each in scheduled)
    return StepPlan([each.span for each in scheduled], wants_hidden_states)


def names_of(scheduled: list[ScheduledSequence]) -> list[str]:
    return ["decode" if each.sequence.is_decoding else "prefill" for each in scheduled]
