"""A count's recent rate."""

from collections import deque

_WINDOW_SECONDS = 5


class Rate:
    """One thread adds, and any thread may read."""

    def __init__(self) -> None:
        self._counts_by_second: deque[tuple[int, int]] = deque(maxlen=_WINDOW_SECONDS + 1)

    def add(self, count: int, now: float) -> None:
        counts = self._counts_by_second
        if counts and counts[-1][0] == int(now):
            counts[-1] = (int(now), counts[-1][1] + count)
        else:
            counts.append((int(now), count))

    def per_second(self, now: float) -> float:
        since = int(now) - _WINDOW_SECONDS
        total = sum(count for second, count in self._counts_by_second.copy() if second >= since)
        return total / (now - since)
