"""Brings a reply that only repeats itself to its end."""

from collections import Counter, deque
from collections.abc import Collection

import numpy as np

from despina.protocol.step import Floats

# A token is stale if the run that it ends was in the reply twice before. Code, tables and JSON
# records stay under this share of stale tokens, and the loops of small models pass it.
_RUN_LENGTH = 4
_WINDOW = 256
_STALE_SHARE = 0.8
_BIAS_STEP = 0.5


class LoopEnder:
    """A logits processor for one choice. It changes no text, and only favours the end.

    The favour grows slowly, so that the reply ends where the model would soonest end it.
    """

    def __init__(self, end_ids: Collection[int]) -> None:
        self._end_ids = np.array(list(end_ids), np.intp)
        self._counts: Counter[tuple[int, ...]] = Counter()
        self._stale: deque[bool] = deque(maxlen=_WINDOW)
        self._bias = 0.0

    def __call__(self, logits: Floats, output_ids: list[int]) -> None:
        """Called before every draw, so it need only look at the latest token."""
        run = tuple(output_ids[-_RUN_LENGTH:])
        self._stale.append(self._counts[run] >= 2)
        self._counts[run] += 1
        is_looping = sum(self._stale) >= _STALE_SHARE * _WINDOW
        self._bias = self._bias + _BIAS_STEP if is_looping else 0
        logits[self._end_ids] += self._bias
