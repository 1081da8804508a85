"""A budget for a think block."""

import numpy as np

from despina.contract.step import Floats


class ThinkingBudget:
    """A logits processor for one choice, which forces the end of thinking at the budget."""

    def __init__(
        self, budget: int, start_ids: list[int], end_ids: list[int], *, starts_thinking: bool
    ) -> None:
        self._budget = budget
        self._start_ids = start_ids
        self._end_ids = end_ids
        self._began_at = 0 if starts_thinking else None
        self._has_ended = False

    def __call__(self, logits: Floats, output_ids: list[int]) -> None:
        """Called before every draw, so it need only look at the latest tokens."""
        if self._began_at is None and _ends_with(output_ids, self._start_ids):
            self._began_at = len(output_ids)
        if self._began_at is None or self._has_ended:
            return
        latest = output_ids[max(self._began_at, len(output_ids) - len(self._end_ids)) :]
        if latest == self._end_ids:
            self._has_ended = True
        elif len(output_ids) - self._began_at >= self._budget:
            logits.fill(-np.inf)
            logits[self._end_ids[self._num_written(latest)]] = 0

    def _num_written(self, latest: list[int]) -> int:
        """How much of the closing tokens is already there, whether forced or the model's own."""
        counts = range(len(self._end_ids) - 1, 0, -1)
        return next((count for count in counts if latest[-count:] == self._end_ids[:count]), 0)


def _ends_with(token_ids: list[int], suffix: list[int]) -> bool:
    return bool(suffix) and token_ids[-len(suffix) :] == suffix
