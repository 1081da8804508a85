"""A drafter that asks a smaller model."""

import numpy as np

from despina.engine.request import Guess, Guesses, Sequence
from despina.kv_cache.manager import KvCacheManager
from despina.kv_cache.sequence import CachedRequest, CachedSequence
from despina.protocol.step import StepPlan
from despina.runners.interface import Runner

#: A long prompt is not waited for. Each step reads this much of it, and drafts once it is read.
CATCH_UP_TOKENS = 256


class DraftModel:
    """Each sequence has a shadow in the small model, which keeps its blocks while it runs.

    One that finds no room gets no drafts until another has ended, so none is computed twice.
    """

    def __init__(
        self, runner: Runner, kv_cache: KvCacheManager, vocab_size: int, max_model_len: int
    ) -> None:
        self._kv_cache = kv_cache
        self.runner = runner
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len
        self._shadows: dict[Sequence, CachedSequence] = {}

    def guess(self, sequence: Sequence) -> Guesses:
        for ended in [each for each in self._shadows if not each.is_admitted]:
            self._kv_cache.release(self._shadows.pop(ended))
        shadow = self._shadow_of(sequence)
        if (guess := self._next_token(shadow)) is None:
            return
        yield guess
        # Guesses go to a fork, since a recurrent state cannot take back a wrong one.
        fork = CachedSequence(shadow.request, [*shadow.token_ids, guess.token_id])
        self._kv_cache.share(shadow, fork)
        try:
            while guess := self._next_token(fork):
                yield guess
                fork.token_ids.append(guess.token_id)
        finally:
            self._kv_cache.release(fork)

    def clear(self) -> None:
        self._shadows.clear()
        self._kv_cache.clear()

    def _shadow_of(self, sequence: Sequence) -> CachedSequence:
        request = CachedRequest(cache_salt=sequence.request.cache_salt)
        shadow = self._shadows.setdefault(sequence, CachedSequence(request, []))
        shadow.token_ids += sequence.token_ids[len(shadow.token_ids) :]
        shadow.next_output = len(shadow.token_ids) - 1
        return shadow

    def _next_token(self, sequence: CachedSequence) -> Guess | None:
        """The likeliest one. None if there is no room, or if there is more to read first."""
        kv_cache, length = self._kv_cache, len(sequence.token_ids)
        if length >= self._max_model_len:
            return None
        is_admitted = sequence.is_admitted or kv_cache.admit(sequence)
        if not (is_admitted and kv_cache.grow(sequence, length)):
            kv_cache.release(sequence)
            return None
        start = sequence.num_computed_tokens
        end = min(length, start + CATCH_UP_TOKENS)
        span = kv_cache.prepare(sequence, sequence.token_ids[start:end], int(end == length))
        try:
            logits = self.runner.run(StepPlan([span])).logits
            sequence.num_computed_tokens = end
        finally:
            kv_cache.commit(sequence)
        if end < length:
            return None
        row = logits[0, : self._vocab_size]
        best = int(row.argmax())
        return Guess(best, 1 / float(np.exp(row - row[best]).sum()))
