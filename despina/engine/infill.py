"""The rules of llama-server's `infill` sampler, which keeps an editor's suggestions short."""

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from despina.engine.processors import LogitsProcessor
from despina.engine.sampler import Sampler
from despina.protocol.step import Floats

_MAX_CANDIDATES = 64
#: The reply ends if that is likelier than a third of the average candidate.
_END_ADVANTAGE = 3
_LEAST_PROBABILITY = 0.2


def end_when_unsure(
    sampler: Sampler, end_ids: Collection[int], token_bytes: Callable[[int], bytes]
) -> LogitsProcessor:
    """Leaves only the likely ones of the sampler's candidates, or else only the end."""
    top_k = sampler.top_k if 0 < sampler.top_k < _MAX_CANDIDATES else _MAX_CANDIDATES
    cut_offs = replace(sampler, temperature=sampler.temperature or 1, top_k=top_k)
    ends = np.array(list(end_ids), np.intp)

    def process(logits: Floats, output_ids: list[int]) -> None:
        shares = cut_offs.candidates(logits, output_ids).probabilities(len(logits))
        ids = np.flatnonzero(shares)
        likeliest_first = ids[np.argsort(-shares[ids], kind="stable")][:top_k].tolist()
        end_share = float(shares[ends].sum())
        kept: dict[int, float] = {}
        if _END_ADVANTAGE * len(ids) * end_share <= 1 - end_share:
            texts = {each: token_bytes(each) for each in likeliest_first if each not in end_ids}
            kept = _likely(_pooled(texts, shares))
        if kept:
            logits.fill(-np.inf)
            logits[list(kept)] = np.log(list(kept.values())) * cut_offs.temperature
        elif np.isfinite(end_logits := logits[ends]).any():  # A grammar may forbid the end.
            logits.fill(-np.inf)
            logits[ends] = end_logits

    return process


def _pooled(texts: dict[int, bytes], shares: Floats) -> dict[int, float]:
    """Where one token begins another, they are one guess, which the earlier stands for."""
    pools: dict[int, float] = {}
    for token_id, text in texts.items():
        kin = (i for i in pools if texts[i].startswith(text) or text.startswith(texts[i]))
        owner = next(kin, token_id)
        pools[owner] = pools.get(owner, 0) + float(shares[token_id])
    return pools


def _likely(shares: dict[int, float]) -> dict[int, float]:
    kept = {each: share for each, share in shares.items() if share >= _LEAST_PROBABILITY}
    floor = sum(kept.values()) / (len(kept) + 1)
    return {each: share for each, share in kept.items() if share >= floor}
