"""Records of steps, and their form as Chrome trace events, which Perfetto opens."""

from collections.abc import Iterable
from typing import Any, NamedTuple


class StepRecord(NamedTuple):
    name: str
    started_at: float
    ended_at: float
    num_sequences: int = 0
    num_tokens: int = 0

    def counting(self, num_tokens: int) -> "StepRecord":
        """This record with one more sequence in it."""
        return StepRecord(*self[:3], self.num_sequences + 1, self.num_tokens + num_tokens)


def chrome_trace(records: Iterable[StepRecord], origin: float) -> dict[str, Any]:
    return {
        "displayTimeUnit": "ms",
        "traceEvents": [
            {
                "name": record.name,
                "ph": "X",
                "pid": 1,
                "tid": 1,
                # Both ends are rounded, not the length, so that neighbours never overlap.
                "ts": (start := round((record.started_at - origin) * 1e6)),
                "dur": round((record.ended_at - origin) * 1e6) - start,
                "args": {"sequences": record.num_sequences, "tokens": record.num_tokens},
            }
            for record in records
        ],
    }
