"""A budget for a think block."""

from collections.abc import Callable

import numpy as np

from despina.protocol.step import Floats


class ThinkingBudget:
    """A logits processor for one choice, which forces the end of thinking at the budget.

    A model can spell a tag with many runs of tokens, so only the text tells whether it thinks.
    `is_thinking_after` is given each token once, and answers for the reply so far.
    """

    def __init__(
        self, budget: int, end_ids: list[int], is_thinking_after: Callable[[list[int]], bool]
    ) -> None:
        self._budget = budget
        self._end_ids = end_ids
        self._is_thinking_after = is_thinking_after
        self._began_at: int | None = None
        self._ids_to_force: list[int] | None = None

    def __call__(self, logits: Floats, output_ids: list[int]) -> None:
        """Called before every draw, so it need only look at the latest token."""
        if self._ids_to_force is None and self._is_thinking_after(output_ids[-1:]):
            if self._began_at is None:
                self._began_at = len(output_ids)
            if len(output_ids) - self._began_at >= self._budget:
                num_written = self._num_written(output_ids[self._began_at :])
                self._ids_to_force = self._end_ids[num_written:]
        if self._ids_to_force:
            logits.fill(-np.inf)
            logits[self._ids_to_force.pop(0)] = 0

    def _num_written(self, thought: list[int]) -> int:
        """How many of the closing tokens the model has just written itself."""
        counts = range(len(self._end_ids) - 1, 0, -1)
        return next((count for count in counts if thought[-count:] == self._end_ids[:count]), 0)
