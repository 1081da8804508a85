"""Checks at load that this build, CPU and graph keep the same-answer promise."""

from itertools import pairwise

import numpy as np

from despina.protocol.step import Floats
from despina.runners.direct import DirectBatch
from despina.runners.interface import Runner

# Attention sums over chunks of 128 tokens. One piece ends inside the first, the next crosses into
# the second, and the last is a lone token, as in decoding.
_NUM_TOKENS = 134
_FIRST_PIECE = 5


def is_batch_invariant(runner: Runner, vocab_size: int, max_model_len: int) -> bool:
    """Whether a prompt's logits are the same bits whole and alone, as in pieces and in company.

    It takes the whole KV pool, so it must run before any request does.
    """
    layout, text_start = runner.kv.layout, runner.info.text_start
    set_aside = layout.peak_bytes(text_start + _FIRST_PIECE, _FIRST_PIECE)
    room = max(0, layout.max_tokens(_NUM_TOKENS, set_aside) - text_start)
    # A pool with room for only one sequence never gives it company.
    company = [0] if room else []
    length = min(_NUM_TOKENS, max_model_len - text_start, room or layout.max_tokens(_NUM_TOKENS))
    token_ids = np.random.default_rng(0).integers(vocab_size, size=length).tolist()

    whole = _whole(runner, token_ids)
    batch = DirectBatch(runner)
    for start, end in pairwise(sorted({0, min(_FIRST_PIECE, length - 1), length - 1, length})):
        pieced = batch.run([company, token_ids[start:end]]).logits[-1:]
    return bool(np.array_equal(whole, pieced))


def is_repeatable(runner: Runner) -> bool:
    """Whether the very same run gives the same bits twice."""
    return bool(np.array_equal(_whole(runner, [0, 1]), _whole(runner, [0, 1])))


def _whole(runner: Runner, token_ids: list[int]) -> Floats:
    return DirectBatch(runner).run([token_ids]).logits[:1].copy()
