"""Draws one token from a row of logits, without ever sorting the vocabulary.

A draw depends only on the logits and on (seed, choice, position), never on earlier draws or on
other requests. That is why batching, preemption and drafts cannot change an answer.
"""

import hashlib
import math
from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from despina.engine.scores import broken_logits_error
from despina.errors import RequestError, invalid
from despina.protocol.step import Floats

# Colder than this, dividing by the temperature would overflow; the draw is greedy anyway.
_COLDEST = 1e-5
_CHUNK = 256
# The bits of a float32 below its exponent and its first three mantissa bits.
_BUCKET_SHIFT = 20


class Candidates(NamedTuple):
    """Tokens with unnormalised weights. `ids` is None while they are the whole vocabulary."""

    weights: Floats
    ids: NDArray[np.intp] | None = None

    def at_least(self, floor: float) -> "Candidates":
        kept = np.flatnonzero(self.weights >= np.float32(floor))
        return Candidates(self.weights[kept], kept if self.ids is None else self.ids[kept])

    def pick(self, uniform: float) -> int:
        # A running sum of the whole vocabulary is slow, so find the chunk, then the token in it.
        chunk_weights = np.add.reduceat(self.weights, np.arange(0, len(self.weights), _CHUNK))
        chunk, uniform = _locate(chunk_weights, uniform)
        offset, _ = _locate(self.weights[chunk * _CHUNK : (chunk + 1) * _CHUNK], uniform)
        index = chunk * _CHUNK + offset
        return index if self.ids is None else int(self.ids[index])

    def probabilities(self, vocab_size: int) -> Floats:
        dense = np.zeros(vocab_size, np.float32)
        dense[slice(None) if self.ids is None else self.ids] = self.weights / self.weights.sum()
        return dense


@dataclass(frozen=True, slots=True)
class TopP:
    """A nucleus size that may shrink with each token, until a reset token restores it."""

    initial: float = 1.0
    decay: float = 1.0
    minimum: float = 0.0
    reset_ids: frozenset[int] = frozenset()

    def after(self, output_ids: list[int]) -> float:
        if self.decay == 1 and self.minimum <= self.initial:
            return self.initial
        resets = (age for age, each in enumerate(reversed(output_ids)) if each in self.reset_ids)
        age = next(resets, len(output_ids))
        return max(self.initial * self.decay**age, self.minimum) if age else self.initial


@dataclass(frozen=True, slots=True)
class Sampler:
    temperature: float = 0.0
    top_k: int = 0
    top_p: TopP = TopP()
    min_p: float = 0.0
    seed: int = 0

    def candidates(self, logits: Floats, output_ids: list[int]) -> Candidates:
        """Applies temperature, min-p, top-k and top-p, in vLLM's order. Ties are all kept."""
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise nothing_allowed_error() if logits[best] < 0 else broken_logits_error()
        top_p = self.top_p.after(output_ids)
        if self.temperature < _COLDEST or self.top_k == 1 or top_p == 0:
            return Candidates(np.ones(1, np.float32), np.array([best]))

        weights = logits - logits[best]
        weights /= np.float32(self.temperature)
        candidates = Candidates(np.exp(weights, out=weights))
        if self.min_p:
            candidates = candidates.at_least(self.min_p)
        if 0 < self.top_k < len(candidates.weights):
            kth = np.partition(candidates.weights, -self.top_k)[-self.top_k]
            candidates = candidates.at_least(float(kth))
        return _nucleus(candidates, top_p) if top_p < 1 else candidates

    def processed(self, logits: Floats, candidates: Candidates) -> Floats:
        """The logits that a draw follows. As in vLLM, a greedy draw leaves them as they are."""
        if self.temperature < _COLDEST:
            return logits
        kept = slice(None) if candidates.ids is None else candidates.ids
        processed = np.full_like(logits, -np.inf)
        processed[kept] = logits[kept] / np.float32(self.temperature)
        return processed

    def draw(self, candidates: Candidates, choice: int, position: int) -> int:
        if candidates.ids is not None and len(candidates.ids) == 1:
            return int(candidates.ids[0])
        digest = hashlib.blake2b(b"%d,%d,%d" % (self.seed, choice, position), digest_size=8)
        return candidates.pick((int.from_bytes(digest.digest(), "little") >> 11) / 2**53)


def nothing_allowed_error() -> RequestError:
    return invalid(
        "The request's options leave no token that may be generated. Loosen one of "
        "allowed_token_ids, bad_words, min_tokens, no_repeat_ngram_size and the grammar."
    )


def _nucleus(candidates: Candidates, top_p: float) -> Candidates:
    """The fewest likeliest candidates whose share reaches `top_p`."""
    total = float(candidates.weights.sum())
    # Even all of the tokens below this floor together could not reach into the nucleus.
    candidates = candidates.at_least(min(1.0, (1 - top_p) * total / len(candidates.weights)))
    # Positive floats order like their bits, so this is a histogram. Only one bucket is sorted.
    weights = candidates.weights
    buckets = weights.view(np.int32) >> _BUCKET_SHIFT
    mass_from = np.cumsum(np.bincount(buckets, weights)[::-1])[::-1]
    wanted = min(top_p * total, mass_from[0])
    edge = np.flatnonzero(mass_from >= wanted)[-1]
    in_edge = np.sort(weights[buckets == edge])
    mass_before = mass_from[edge] - np.cumsum(in_edge, dtype=np.float64)
    lightest = min(np.count_nonzero(mass_before >= wanted), len(in_edge) - 1)
    return candidates.at_least(float(in_edge[lightest]))


def _locate(weights: Floats, uniform: float) -> tuple[int, float]:
    """The index whose share of [0, 1) holds `uniform`, and where in that share it lies."""
    # Between two steps the caches are cold, and each new NumPy routine costs more than this does.
    ends = weights.cumsum(dtype=np.float64).data
    target = min(uniform * ends[-1], math.nextafter(ends[-1], 0))
    index = bisect_right(ends, target)
    start = ends[index - 1] if index else 0.0
    return index, (target - start) / (ends[index] - start)
