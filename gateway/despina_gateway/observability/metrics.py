"""Prometheus metrics, under vLLM's names wherever the meaning is the same.

Latencies are measured here, for the gateway's requests. Counters and gauges of the engine are read
from the decoders at each scrape, and so include Triton's direct callers.
"""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.metrics import disable_created_metrics
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from despina.errors import ErrorCode, RequestError
from despina.protocol.events import Delta, Done, Statistics
from despina.protocol.replies import Status
from despina_gateway.observability.observer import Arrival
from despina_gateway.registry import Reading
from despina_gateway.settings import METRICS_DIR_VARIABLE

_MODEL = "model_name"
#: A sum over decoders would fall when one restarts, so each has its own series.
_DECODER = (_MODEL, "engine")
_GAP_BUCKETS = (0.005, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10)
_WAIT_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_TOKEN_BUCKETS = tuple(step * 10**power for power in range(6) for step in (1, 2, 5))

#: The fields of `Totals`, with each one's name and help.
_TOTALS = {
    "prompt_tokens": ("vllm:prompt_tokens", "Prompt tokens processed."),
    "generation_tokens": ("vllm:generation_tokens", "Tokens generated."),
    "prefix_cache_queries": ("vllm:prefix_cache_queries", "Prompt tokens looked up."),
    "prefix_cache_hits": ("vllm:prefix_cache_hits", "Prompt tokens found in the cache."),
    "disk_cache_hits": ("vllm:external_prefix_cache_hits", "Prompt tokens read from disk."),
    "preemptions": ("vllm:num_preemptions", "Requests set aside for lack of KV blocks."),
    "drafts_offered": ("vllm:spec_decode_num_draft_tokens", "Draft tokens offered."),
    "drafts_accepted": ("vllm:spec_decode_num_accepted_tokens", "Draft tokens accepted."),
    "steps": ("despina:engine_steps", "Runs of the model."),
    "remote_prefills": ("despina:remote_prefills", "Prompts that a prefill peer computed."),
    "remote_prefill_fallbacks": ("despina:remote_prefill_fallbacks", "Those finished locally."),
}


def kv_usage(statuses: Iterable[Status]) -> float:
    """The share of the pools' bytes that live requests hold."""
    sizes = [(s.num_used_blocks * s.block_bytes, s.num_blocks * s.block_bytes) for s in statuses]
    return sum(used for used, _ in sizes) / max(1, sum(size for _, size in sizes))


_GAUGES = {
    "vllm:num_requests_running": ("Requests in the batch.", lambda s: s.num_running),
    "vllm:num_requests_waiting": ("Requests in the queue.", lambda s: s.num_waiting),
    "vllm:kv_cache_usage_perc": ("The KV pool's use, from 0 to 1.", lambda s: kv_usage([s])),
    "despina:kv_cached_blocks": ("Blocks kept for their prefix.", lambda s: s.num_cached_blocks),
    "despina:state_bytes": ("Recurrent state that is in use.", lambda s: s.state_bytes),
    "despina:snapshot_bytes": ("Recurrent state kept for its prefix.", lambda s: s.snapshot_bytes),
    "despina:sleeping": ("1 while the decoder is asleep.", lambda s: s.is_sleeping),
    "despina:sessions": ("Sessions that the decoder remembers.", lambda s: s.num_sessions),
}


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        self.first_token = self._histogram("time_to_first_token_seconds", "Until the first token.")
        self.token_gap = self._histogram(
            "inter_token_latency_seconds", "Between a choice's deltas.", _GAP_BUCKETS
        )
        self.per_token = self._histogram(
            "request_time_per_output_token_seconds", "A request's mean gap.", _GAP_BUCKETS
        )
        self.latency = self._histogram("e2e_request_latency_seconds", "A whole generation.")
        self.queue_time = self._histogram("request_queue_time_seconds", "Waiting to be scheduled.")
        self.prefill_time = self._histogram("request_prefill_time_seconds", "Reading the prompt.")
        self.decode_time = self._histogram("request_decode_time_seconds", "After the first token.")
        self.prompt_tokens = self._histogram(
            "request_prompt_tokens", "A prompt's tokens.", _TOKEN_BUCKETS
        )
        self.output_tokens = self._histogram(
            "request_generation_tokens", "A request's generated tokens.", _TOKEN_BUCKETS
        )
        self.finished = self._counter(
            "vllm:request_success", "Choices that ended, by reason.", _MODEL, "finished_reason"
        )
        self.failed = self._counter(
            "despina:request_failure", "Generations refused or failed.", _MODEL, "code"
        )
        self.failovers = self._counter(
            "despina:failovers", "Generations moved from a lost decoder.", _MODEL
        )
        self.http_requests = self._counter(
            "http_requests", "HTTP requests answered.", "method", "handler", "status"
        )

    def render(self, reading: Reading) -> bytes:
        scrape = CollectorRegistry()
        scrape.register(_EngineCollector(reading))
        if METRICS_DIR_VARIABLE in os.environ:
            MultiProcessCollector(scrape)  # type: ignore[no-untyped-call]
            return generate_latest(scrape)
        return generate_latest(scrape) + generate_latest(self._registry)

    def _histogram(
        self, name: str, help: str, buckets: Sequence[float] = _WAIT_BUCKETS
    ) -> Histogram:
        return Histogram(f"vllm:{name}", help, [_MODEL], buckets=buckets, registry=self._registry)

    def _counter(self, name: str, help: str, *labels: str) -> Counter:
        return Counter(name, help, labels, registry=self._registry)


@dataclass(eq=False)
class _EngineCollector(Collector):
    reading: Reading

    def collect(self) -> Iterator[Metric]:
        statuses, problem = self.reading
        yield GaugeMetricFamily("despina:healthy", "1 when /health is 200.", int(not problem))
        for name, (help, read) in _GAUGES.items():
            gauge = GaugeMetricFamily(name, help, labels=_DECODER)
            for place, status in statuses.items():
                labels = [place.model_id, place.engine]
                gauge.add_metric(labels, read(status))  # type: ignore[no-untyped-call]
            yield gauge
        for field, (name, help) in _TOTALS.items():
            counter = CounterMetricFamily(name, help, labels=_DECODER)
            for place, status in statuses.items():
                counter.add_metric([place.model_id, place.engine], getattr(status.totals, field))
            yield counter


class Measurement:
    """The `Observer` that feeds one generation into the metrics."""

    def __init__(self, metrics: Metrics, arrival: Arrival) -> None:
        self._metrics = metrics
        self._model_id = arrival.model_id
        self._token_gap = metrics.token_gap.labels(arrival.model_id)
        metrics.failovers.labels(arrival.model_id)  # A rate needs the zero before the first one.
        self._arrived_at = time.monotonic()
        self._last_delta_at: dict[int, float] = {}

    def on_delta(self, delta: Delta) -> None:
        now = time.monotonic()
        if delta.choice in self._last_delta_at:
            self._token_gap.observe(now - self._last_delta_at[delta.choice])
        elif not self._last_delta_at:
            self._observe(self._metrics.first_token, now - self._arrived_at)
        self._last_delta_at[delta.choice] = now
        if delta.finish_reason:
            # vLLM's engine knows nothing of tools, and counts a call as a stop.
            reason = "length" if delta.finish_reason == "length" else "stop"
            self._metrics.finished.labels(self._model_id, reason).inc()

    def on_end(self, outcome: Done | RequestError) -> None:
        if isinstance(outcome, Done):
            self._record(outcome.statistics)
        elif outcome.code is ErrorCode.CANCELLED:
            self._metrics.finished.labels(self._model_id, "abort").inc()
        else:
            self._metrics.failed.labels(self._model_id, outcome.code.value).inc()

    def _record(self, statistics: Statistics) -> None:
        metrics = self._metrics
        decode_seconds = (statistics.total_ms - statistics.first_token_ms) / 1000
        prefill_seconds = max(0, statistics.first_token_ms - statistics.wait_ms) / 1000
        self._observe(metrics.latency, time.monotonic() - self._arrived_at)
        self._observe(metrics.queue_time, statistics.wait_ms / 1000)
        self._observe(metrics.prefill_time, prefill_seconds)
        self._observe(metrics.decode_time, decode_seconds)
        self._observe(metrics.prompt_tokens, statistics.prompt_tokens)
        self._observe(metrics.output_tokens, statistics.output_tokens)
        tokens_per_choice = statistics.output_tokens / max(1, len(self._last_delta_at))
        if tokens_per_choice > 1:
            self._observe(metrics.per_token, decode_seconds / (tokens_per_choice - 1))

    def _observe(self, histogram: Histogram, value: float) -> None:
        histogram.labels(self._model_id).observe(value)
