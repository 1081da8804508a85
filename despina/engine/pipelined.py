"""An engine that keeps as many steps in flight as its runner has stages, so that all of them work.

The scheduler knows nothing of this. A sequence whose step is in flight is merely not ready.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from despina.engine.engine import Engine, names_of, plan_of
from despina.engine.events import EngineEvent
from despina.engine.request import Sequence
from despina.engine.scheduler import ScheduledSequence, StepLimits
from despina.kv_cache.manager import KvCacheManager
from despina.protocol.step import StepResult
from despina.runners.interface import PipelinedRunner

# Stages work on a prompt together only if it takes several steps.
_TOKENS_WHEN_NONE_STREAM = 256


@dataclass(frozen=True, slots=True)
class PipelinedLimits(StepLimits):
    @property
    def max_span_tokens(self) -> int:
        return self.max_num_batched_tokens or _TOKENS_WHEN_NONE_STREAM


class _Flight(NamedTuple):
    scheduled: list[ScheduledSequence]
    names: list[str]
    started_at: float
    finish: Callable[[], StepResult]


class PipelinedEngine(Engine):
    def __init__(
        self, runner: PipelinedRunner, kv_cache: KvCacheManager, limits: StepLimits, vocab_size: int
    ) -> None:
        super().__init__(runner, kv_cache, limits, vocab_size)
        self._pipeline = runner
        self._depth = len(runner.info.stage_layers)
        self._flights: deque[_Flight] = deque()

    @property
    def is_broken(self) -> bool:
        return self._pipeline.is_broken

    def step(self) -> list[EngineEvent]:
        """Starts a step if there is room and work for one. Otherwise waits for the oldest."""
        started_at = time.monotonic()
        scheduled = self._schedule() if len(self._flights) < self._depth else []
        self.is_blocked = not (scheduled or self._flights)
        if scheduled:
            return self._launch(scheduled, started_at)
        return self._land(self._flights.popleft()) if self._flights else []

    def _deferred(self, streams: list[Sequence]) -> list[Sequence]:
        """The streams are spread evenly over the steps, or one step would take them all."""
        num_streams = sum(each.is_decoding for each in self.scheduler.running)
        excess = super()._deferred(streams)
        others = [each for each in streams if each not in excess]
        return excess + others[math.ceil(num_streams / self._depth) :]

    def _launch(self, scheduled: list[ScheduledSequence], started_at: float) -> list[EngineEvent]:
        names = names_of(scheduled)
        try:
            finish = self._pipeline.submit(plan_of(scheduled))
        except Exception:
            return self._settle_all(scheduled, self._run(scheduled))
        self._flights.append(_Flight(scheduled, names, started_at, finish))
        for sequence, span in scheduled:
            sequence.is_held = bool(span.num_outputs)
        # Nothing comes back from the middle of a prompt, so its next chunk can follow at once.
        chunks = [each for each in scheduled if not each.span.num_outputs]
        return self._settle_all(chunks, [[] for _ in chunks])

    def _land(self, flight: _Flight) -> list[EngineEvent]:
        held = [each for each in flight.scheduled if each.span.num_outputs]
        for sequence, _ in held:
            sequence.is_held = False
        try:
            outcomes = self._share_out(held, flight.finish())
        except Exception:
            # One that was preempted on the way has lost its blocks, and must not write to them.
            held = [each for each in held if each.sequence.is_admitted]
            outcomes = self._run(held) if held else []
        events = self._settle_all(held, outcomes)
        self._record(flight.scheduled, flight.names, flight.started_at)
        return events
