"""Runs tokens through a runner with no engine. It takes the runner's whole KV pool."""

from collections.abc import Sequence

import numpy as np

from despina.errors import SetupError
from despina.kv_cache.manager import KvCacheManager
from despina.kv_cache.sequence import CachedRequest, CachedSequence
from despina.kv_cache.tables import CachePolicy
from despina.protocol.step import Floats, Span, StepPlan, StepResult
from despina.runners.interface import Runner

#: Bounds the memory that a run's activations take.
_CHUNK_TOKENS = 512


class DirectBatch:
    """Sequences that start empty, and that each `run` makes longer."""

    def __init__(self, runner: Runner, step_tokens: int = 2**30) -> None:
        """`step_tokens` bounds what one run adds to a sequence, and so the room that it needs."""
        self.kv_cache = KvCacheManager(
            runner.kv, CachePolicy(is_enabled=False, step_tokens=step_tokens)
        )
        self.sequences: list[CachedSequence] = []
        self._runner = runner

    def run(
        self,
        token_ids: Sequence[Sequence[int]],
        num_outputs: int | None = 1,
        *,
        adapter: str | None = None,
        wants_hidden_states: bool = False,
    ) -> StepResult:
        """Adds `token_ids[i]` to sequence i. Each gives its last rows: all of them for None."""
        while len(self.sequences) < len(token_ids):
            self.sequences.append(CachedSequence(CachedRequest(adapter=adapter), []))
        news = [(each, new) for each, new in zip(self.sequences, token_ids, strict=False) if new]
        spans = [self._extend(sequence, list(new), num_outputs) for sequence, new in news]
        result = self._runner.run(StepPlan(spans, wants_hidden_states))
        for sequence, _ in news:
            sequence.num_computed_tokens = len(sequence.token_ids)
            self.kv_cache.commit(sequence)
        return result

    def _extend(self, sequence: CachedSequence, new: list[int], num_outputs: int | None) -> Span:
        wanted = len(new) if num_outputs is None else min(num_outputs, len(new))
        if not sequence.token_ids:
            new = [0] * self._runner.info.text_start + new
        sequence.token_ids += new
        length = len(sequence.token_ids)
        is_admitted = sequence.is_admitted or self.kv_cache.admit(sequence)
        if not (is_admitted and self.kv_cache.grow(sequence, length)):
            raise SetupError(
                f"The KV pool has no room for {length:,} tokens. Raise --kv-cache-memory-bytes."
            )
        return self.kv_cache.prepare(sequence, new, wanted)


def run_sequence(
    runner: Runner, token_ids: Sequence[int], num_outputs: int | None = None
) -> Floats:
    """The logits after each of the last `num_outputs` tokens, or after every token."""
    batch = DirectBatch(runner, _CHUNK_TOKENS)
    first_wanted = 0 if num_outputs is None else len(token_ids) - num_outputs
    pieces = []
    for start in range(0, len(token_ids), _CHUNK_TOKENS):
        chunk = token_ids[start : start + _CHUNK_TOKENS]
        pieces.append(batch.run([chunk], max(0, start + len(chunk) - first_wanted)).logits)
    return np.concatenate(pieces)


def longest_sequence(runner: Runner) -> int:
    """The most tokens that `run_sequence` has room for."""
    return runner.kv.layout.max_tokens(_CHUNK_TOKENS)
