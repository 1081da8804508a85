"""Logprobs, ranks and alternatives, from a row of logits."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from despina.errors import ErrorCode, RequestError
from despina.protocol.step import Floats


class Score(NamedTuple):
    token_id: int
    logprob: float
    rank: int
    #: The likeliest tokens with their logprobs, best first.
    top: list[tuple[int, float]]


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def best_ids(values: Floats, count: int) -> NDArray[np.intp]:
    """The ids of the `count` largest values, best first, and the lower id first in a tie."""
    count = min(count, len(values))
    if not count:
        return np.empty(0, np.intp)
    floor = np.partition(values, -count)[-count]
    above = np.flatnonzero(values > floor)
    ids = np.concatenate([above, np.flatnonzero(values == floor)[: count - len(above)]])
    return ids[np.argsort(-values[ids], kind="stable")]


def score_tokens(
    logits: Floats, token_ids: list[int], num_alternatives: int, normalize: bool = True
) -> list[Score]:
    """The scores that these tokens would have at one position. No alternative is impossible."""
    logprobs = log_softmax(logits) if normalize else logits
    if np.isnan(logprobs[0]):
        raise broken_logits_error()
    best = best_ids(logits, num_alternatives)
    top = [(int(each), float(logprobs[each])) for each in best if logits[each] > -np.inf]
    return [
        Score(each, float(logprobs[each]), 1 + int(np.count_nonzero(logits > logits[each])), top)
        for each in token_ids
    ]


def broken_logits_error() -> RequestError:
    return RequestError(ErrorCode.INTERNAL, "The model gave logits that are not finite.")
