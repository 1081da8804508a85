"""What a run measured."""

import statistics
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, pairwise

from pydantic import BaseModel, Field

from despina.clients.bench.timing import Timing


class Spread(BaseModel):
    """Milliseconds."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float

    @classmethod
    def of(cls, seconds: list[float]) -> "Spread | None":
        if not seconds:
            return None
        ordered = sorted(1000 * value for value in seconds)
        # The nearest rank, so that every percentile is a value that was measured.
        p50, p90, p99 = (ordered[-(-len(ordered) * rank // 100) - 1] for rank in (50, 90, 99))
        return cls(mean=statistics.fmean(ordered), p50=p50, p90=p90, p99=p99, max=ordered[-1])

    def __str__(self) -> str:
        return "  ".join(f"{name} {value:.1f}" for name, value in self) + " ms"


class BenchReport(BaseModel):
    """Token counts are the server's own. Failed requests count only in `errors`."""

    model: str
    streams: int
    requests: int
    errors: list[str]
    seconds: float
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    output_tokens_per_second: float = Field(description="Over the whole run, prefill included.")
    decode_tokens_per_second: float | None = Field(
        description="Over the times at which every stream was decoding. None: there were none."
    )
    tokens_per_event: float = Field(description="Well above 1 when drafts were accepted.")
    time_to_first_token: Spread | None
    inter_token: Spread | None = Field(description="Gaps between arrivals; `max` is the longest.")

    @classmethod
    def of(
        cls, model: str, streams: int, timings: list[Timing], errors: list[str]
    ) -> "BenchReport":
        seconds = max(t.ended_at for t in timings) - min(t.sent_at for t in timings)
        output_tokens = sum(t.num_output_tokens for t in timings)
        gaps = (b - a for t in timings for a, b in pairwise(t.event_times))
        return cls(
            model=model,
            streams=streams,
            requests=len(timings),
            errors=errors,
            seconds=seconds,
            input_tokens=sum(t.num_input_tokens for t in timings),
            cached_tokens=sum(t.num_cached_tokens for t in timings),
            output_tokens=output_tokens,
            output_tokens_per_second=output_tokens / seconds,
            decode_tokens_per_second=_decode_rate(timings, streams),
            tokens_per_event=output_tokens / sum(len(t.event_times) for t in timings),
            time_to_first_token=Spread.of([t.event_times[0] - t.sent_at for t in timings]),
            inter_token=Spread.of([gap for gap in gaps if gap]),
        )

    def __str__(self) -> str:
        decode_rate = self.decode_tokens_per_second
        rows = {
            "model": self.model,
            "requests": f"{self.requests} on {self.streams} streams in {self.seconds:.2f} s, "
            f"{len(self.errors)} failed",
            "tokens": f"{self.input_tokens} in ({self.cached_tokens} cached), "
            f"{self.output_tokens} out ({self.tokens_per_event:.2f} an event)",
            "throughput": f"{self.output_tokens_per_second:.1f} tokens/s",
            "steady decode": f"{decode_rate:.1f} tokens/s"
            if decode_rate
            else "the streams never all decoded at once",
            "first token": self.time_to_first_token,
            "between tokens": self.inter_token or "no reply had two events",
        }
        return "\n".join(f"{label:<16}{value}" for label, value in rows.items())


def _decode_rate(timings: list[Timing], streams: int) -> float | None:
    windows = list(_windows_of_full_decoding(timings, streams))
    if not windows:
        return None
    starts = [start for start, _ in windows]
    tokens = 0.0
    for timing in timings:
        # The first event is the prefill's token, and the others share the rest evenly.
        later_times = timing.event_times[1:]
        for time in later_times:
            start, end = windows[max(0, bisect_right(starts, time) - 1)]
            if start < time <= end:
                tokens += (timing.num_output_tokens - 1) / len(later_times)
    return tokens / sum(end - start for start, end in windows)


def _windows_of_full_decoding(timings: list[Timing], streams: int) -> Iterator[tuple[float, float]]:
    changes = sorted(
        change for t in timings for change in ((t.event_times[0], 1), (t.event_times[-1], -1))
    )
    num_decoding = accumulate(step for _, step in changes)
    for count, ((start, _), (end, _)) in zip(num_decoding, pairwise(changes), strict=False):
        if count == streams and end > start:
            yield start, end
