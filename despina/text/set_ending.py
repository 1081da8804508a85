"""Ends a set that the model only repeats itself in. Its reply would else run to the token limit."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from despina.text.reader import ReplyFormat, ReplyReader


class SetEnding:
    """A logits processor for one choice, which comes after the grammar's."""

    def __init__(self, form: ReplyFormat, comma_ids: Sequence[int]) -> None:
        self._reader = ReplyReader(form, itertools.repeat(""))
        self._comma_ids = np.array(comma_ids, np.intp)
        self._num_seen = 0

    def __call__(self, logits: NDArray[np.float32], output_ids: Sequence[int]) -> None:
        for token_id in output_ids[self._num_seen :]:
            self._reader.push(token_id, may_stop=False)
        self._num_seen = len(output_ids)
        if self._reader.is_looping_in_set:
            others = logits.copy()
            others[self._comma_ids[self._comma_ids < len(logits)]] = -np.inf
            if others.max() > -np.inf:
                logits[:] = others
