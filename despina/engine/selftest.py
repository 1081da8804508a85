"""Checks at load that this build, CPU and graph keep the same-answer promise."""

import numpy as np

from despina.protocol.step import Runner, Span, StepPlan

_NUM_TOKENS = 24
_FIRST_CHUNK = 5


def is_batch_invariant(runner: Runner, vocab_size: int, max_model_len: int) -> bool:
    """Whether a prompt's logits are the same bits whole and alone, as in chunks and in company.

    It writes to the pool's first blocks, so it must run before any request does.
    """
    info = runner.info
    length = min(_NUM_TOKENS, max_model_len, (info.num_blocks - 1) * info.block_size)
    token_ids = np.random.default_rng(0).integers(vocab_size, size=length).tolist()
    table = list(range(1, 1 + -(-length // info.block_size)))
    company = Span(token_ids[:2], 0, [0], num_outputs=1)

    whole = runner.run(StepPlan([Span(token_ids, 0, table, num_outputs=1)])).logits[0].copy()
    cuts = sorted({0, min(_FIRST_CHUNK, length - 1), length - 1})
    for start, end in zip(cuts, [*cuts[1:], length], strict=True):
        span = Span(token_ids[start:end], start, table, num_outputs=1)
        pieced = runner.run(StepPlan([company, span])).logits[1]
    return bool(np.array_equal(whole, pieced))
