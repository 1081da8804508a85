"""Notices a reply that only repeats itself, and would go on until the context is full."""

#: Rows, records and lines of code differ somewhere within this many tokens, however alike they are.
_RUN_LENGTH = 512


class LoopWatch:
    """Follows one choice. A loop is two whole rounds and a further run, token for token."""

    def __init__(self) -> None:
        #: By a run's hash, which for integers is the same in every process.
        self._last_ends: dict[int, int] = {}
        self._num_repeats = 0

    def sees_loop(self, output_ids: list[int]) -> bool:
        """To be called once after each token."""
        run, end = hash(tuple(output_ids[-_RUN_LENGTH:])), len(output_ids)
        period = end - self._last_ends.get(run, end)
        self._last_ends[run] = end
        self._num_repeats = self._num_repeats + 1 if period else 0
        return self._num_repeats > period
