"""Models' statuses as Prometheus metrics, under vLLM's names wherever the meaning is the same."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from despina.protocol.replies import Status

_GAPS = (0.005, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10)
_WAITS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_TOKENS = tuple(step * 10**power for power in range(6) for step in (1, 2, 5))


class HistogramSpec(NamedTuple):
    name: str
    help: str
    bounds: Sequence[float] = _WAITS


HISTOGRAMS = {
    "first_token": HistogramSpec("vllm:time_to_first_token_seconds", "Until the first token."),
    "token_gap": HistogramSpec("vllm:inter_token_latency_seconds", "Between deltas.", _GAPS),
    "per_token": HistogramSpec(
        "vllm:request_time_per_output_token_seconds", "A request's mean gap.", _GAPS
    ),
    "latency": HistogramSpec("vllm:e2e_request_latency_seconds", "A whole request."),
    "loading": HistogramSpec("despina:request_loading_time_seconds", "Waiting for the model."),
    "queue": HistogramSpec("vllm:request_queue_time_seconds", "Waiting to be scheduled."),
    "prefill": HistogramSpec("vllm:request_prefill_time_seconds", "Reading the prompt."),
    "decode": HistogramSpec("vllm:request_decode_time_seconds", "After the first token."),
    "prompt_tokens": HistogramSpec("vllm:request_prompt_tokens", "A prompt's tokens.", _TOKENS),
    "output_tokens": HistogramSpec("vllm:request_generation_tokens", "A reply's tokens.", _TOKENS),
}

#: A gateway adds to these two the requests that no model has counted.
FINISHED = ("vllm:request_success", "Choices that ended, by reason.")
FAILED = ("despina:request_failure", "Requests refused or failed.")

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


def metrics_of(model_id: str, engine: str, status: Status) -> Iterator[Metric]:
    """A sum over decoders would fall when one restarts, so each has its own series."""
    labels = {"model_name": model_id, "engine": engine, "version": status.version}

    def metric(
        name: str, help: str, kind: str, *samples: tuple[str, float, dict[str, str]]
    ) -> Metric:
        family = Metric(name, help, kind)
        for suffix, value, own_labels in samples:
            family.add_sample(name + suffix, labels | own_labels, value)
        return family

    for name, (help, read) in _GAUGES.items():
        yield metric(name, help, "gauge", ("", read(status), {}))  # type: ignore[no-untyped-call]
    for field, (name, help) in _TOTALS.items():
        yield metric(name, help, "counter", ("_total", getattr(status.totals, field), {}))
    for reason, count in status.requests.finished.items():
        yield metric(*FINISHED, "counter", ("_total", count, {"finished_reason": reason}))
    for code, count in status.requests.failed.items():
        yield metric(*FAILED, "counter", ("_total", count, {"code": code}))
    for key, histogram in status.requests.histograms.items():
        name, help, bounds = HISTOGRAMS[key]
        edges = [*(str(float(bound)) for bound in bounds), "+Inf"]
        buckets = zip(edges, accumulate(histogram.counts), strict=True)
        yield metric(
            name,
            help,
            "histogram",
            *(("_bucket", count, {"le": edge}) for edge, count in buckets),
            ("_count", sum(histogram.counts), {}),
            ("_sum", histogram.sum, {}),
        )


def render(metrics: Iterable[Metric]) -> bytes:
    """Prometheus' text format, in which the samples of one name must stand together."""
    families: dict[str, Metric] = {}
    for metric in metrics:
        if (family := families.setdefault(metric.name, metric)) is not metric:
            family.samples += metric.samples
    return generate_latest(_Collected(families.values()))


@dataclass(eq=False)
class _Collected(Collector):
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families
