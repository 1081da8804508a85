"""The four workloads on which the servers are compared."""

from collections.abc import Callable
from dataclasses import dataclass

from despina.clients.bench.report import Report


@dataclass(frozen=True)
class Workload:
    streams: int
    input_tokens: int
    output_tokens: int
    #: Always tokens a second, so that more is better.
    score: Callable[[Report], float]
    #: The prompts are computed and cached beforehand, so that only decoding is timed.
    is_primed: bool = False


def throughput(report: Report) -> float:
    return report.output_tokens_per_second


def decode_rate(report: Report) -> float:
    if report.decode_tokens_per_second is None:
        raise SystemExit("The streams never all decoded at once.")
    return report.decode_tokens_per_second


def prefill_rate(report: Report) -> float:
    return report.input_tokens / report.time_to_first_token.max * 1000


WORKLOADS = {
    "solo": Workload(1, 32, 128, throughput),
    "crowd": Workload(16, 256, 128, throughput),
    "long crowd": Workload(16, 1000, 32, decode_rate, is_primed=True),
    "first token": Workload(1, 2000, 1, prefill_rate),
}
