"""A drafter that asks a smaller model."""

import numpy as np

from despina.engine.request import Guess, Offer, Sequence
from despina.kv_cache.manager import KvCacheManager
from despina.kv_cache.sequence import CachedRequest, CachedSequence
from despina.protocol.step import Floats, Span, StepPlan
from despina.runners.interface import Runner

#: Long prompts are not waited for. Each step reads this much of them, the shortest first.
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

    def propose(self, sequences: list[Sequence], offer: Offer) -> None:
        for ended in [each for each in self._shadows if not each.is_admitted]:
            self._kv_cache.release(self._shadows.pop(ended))
        guesses = self._next_tokens({each: self._shadow_of(each) for each in sequences})
        # Guesses go to a fork, since a recurrent state cannot take back a wrong one.
        forks: dict[Sequence, CachedSequence] = {}
        try:
            while sequences := offer(guesses):
                for each in sequences:
                    forks[each] = forks.get(each) or self._fork(self._shadows[each])
                    forks[each].token_ids.append(guesses[each].token_id)
                guesses = self._next_tokens({each: forks[each] for each in sequences})
        finally:
            for fork in forks.values():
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

    def _fork(self, shadow: CachedSequence) -> CachedSequence:
        fork = CachedSequence(shadow.request, shadow.token_ids.copy())
        self._kv_cache.share(shadow, fork)
        return fork

    def _next_tokens(self, shadows: dict[Sequence, CachedSequence]) -> dict[Sequence, Guess]:
        """In one pass. There is none for a shadow that has no room, or more to read first."""
        spans, budget = dict[Sequence, Span](), CATCH_UP_TOKENS
        try:
            for sequence, shadow in sorted(shadows.items(), key=lambda item: _num_unread(item[1])):
                if budget and self._make_room(shadow):
                    token_ids = shadow.token_ids[shadow.num_computed_tokens :][:budget]
                    is_last = len(token_ids) == _num_unread(shadow)
                    spans[sequence] = self._kv_cache.prepare(shadow, token_ids, int(is_last))
                    budget -= len(token_ids)
            if not spans:
                return {}
            logits = self.runner.run(StepPlan(list(spans.values()))).logits
            for sequence, span in spans.items():
                shadows[sequence].num_computed_tokens += len(span.token_ids)
        finally:
            for sequence in spans:
                self._kv_cache.commit(shadows[sequence])
        answered = (sequence for sequence, span in spans.items() if span.num_outputs)
        return dict(zip(answered, map(likeliest, logits[:, : self._vocab_size]), strict=True))

    def _make_room(self, shadow: CachedSequence) -> bool:
        kv_cache, length = self._kv_cache, len(shadow.token_ids)
        is_admitted = length < self._max_model_len and (
            shadow.is_admitted or kv_cache.admit(shadow)
        )
        if is_admitted and kv_cache.grow(shadow, length):
            return True
        kv_cache.release(shadow)
        return False


def likeliest(logits: Floats) -> Guess:
    best = int(logits.argmax())
    return Guess(best, 1 / float(np.exp(logits - logits[best]).sum()))


def _num_unread(shadow: CachedSequence) -> int:
    return len(shadow.token_ids) - shadow.num_computed_tokens
