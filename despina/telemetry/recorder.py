"""Logs, counts and traces the requests of one loaded model, whichever way they came."""

import logging
import threading
import time
from bisect import bisect_left

from despina.errors import ErrorCode
from despina.protocol.events import Delta
from despina.protocol.replies import Histogram, RequestTotals
from despina.settings import DecoderSettings
from despina.telemetry.metrics import HISTOGRAMS
from despina.telemetry.record import Record
from despina.telemetry.spans import Spans

logger = logging.getLogger(__name__)


class Recorder:
    """Safe from any thread."""

    def __init__(self, model_id: str, version: str, settings: DecoderSettings) -> None:
        self.version = version
        self._model_id = model_id
        self._logs = not settings.disable_access_log
        endpoint = settings.otlp_traces_endpoint
        self._spans = Spans(endpoint) if endpoint else None
        self._lock = threading.Lock()
        # A rate needs the zero before the first request.
        self._totals = RequestTotals(
            finished=dict.fromkeys(("stop", "length", "abort"), 0),
            histograms={
                name: Histogram(counts=[0] * (len(spec.bounds) + 1))
                for name, spec in HISTOGRAMS.items()
            },
        )

    def totals(self) -> RequestTotals:
        with self._lock:
            return self._totals.model_copy(deep=True)

    def note_delta(self, record: Record, delta: Delta) -> None:
        now = time.monotonic()
        with self._lock:
            if delta.choice in record.last_delta_at:
                self._observe("token_gap", now - record.last_delta_at[delta.choice])
            elif not record.last_delta_at:
                self._observe("first_token", now - record.arrived_at)
        record.last_delta_at[delta.choice] = now
        if delta.finish_reason:
            record.finish_reasons.append(delta.finish_reason)

    def end(self, record: Record, error: ErrorCode | None) -> None:
        """Once for each request."""
        record.error = error
        with self._lock:
            self._count(record)
            if not record.error:
                self._measure(record)
        if self._logs:
            logger.info("%s", record.line(self._model_id, self.version))
        # A gateway makes its own requests' spans, which cover their failovers too.
        if self._spans and record.origin.via != "gateway":
            self._spans.add(record, self._model_id)

    def close(self) -> None:
        if self._spans:
            self._spans.close()

    def _count(self, record: Record) -> None:
        finished, failed = self._totals.finished, self._totals.failed
        for reason in record.finish_reasons or ([] if record.error else ["stop"]):
            # vLLM's engine knows nothing of tools, and counts a call as a stop.
            finished["length" if reason == "length" else "stop"] += 1
        if record.error is ErrorCode.CANCELLED:
            finished["abort"] += 1
        elif record.error:
            failed[record.error] = failed.get(record.error, 0) + 1

    def _measure(self, record: Record) -> None:
        assert record.statistics
        seconds = {phase: ms / 1000 for phase, ms in record.phases_ms().items()}
        self._observe("latency", sum(seconds.values()))
        self._observe("prompt_tokens", record.statistics.prompt_tokens)
        for phase in ("loading", "queue", "prefill"):
            self._observe(phase, seconds[phase])
        if record.options:
            self._observe("decode", seconds["decode"])
            self._observe("output_tokens", record.statistics.output_tokens)
            num_gaps = record.statistics.output_tokens / record.options.n - 1
            if num_gaps > 0:
                self._observe("per_token", seconds["decode"] / num_gaps)

    def _observe(self, name: str, value: float) -> None:
        histogram = self._totals.histograms[name]
        histogram.counts[bisect_left(HISTOGRAMS[name].bounds, value)] += 1
        histogram.sum += value
