"""A model small enough to reason about, for testing the engine's bookkeeping.

Its "KV" is the token itself, and its logits depend on every token that it reads back through the
block table. So one wrong, stale or shared-when-it-should-not-be slot changes the answer.
"""

import zlib

import numpy as np

from despina.engine.engine import Engine
from despina.engine.events import TokenChosen
from despina.engine.scheduler import StepLimits
from despina.kv_cache.manager import BlockManager
from despina.protocol.step import RunnerInfo, StepResult

VOCAB_SIZE = 12


def toy_logits(token_ids, adapter=None):
    seed = zlib.crc32(repr((list(token_ids), adapter)).encode())
    return np.random.default_rng(seed).normal(0, 2, VOCAB_SIZE).astype(np.float32)


class ToyRunner:
    def __init__(self, num_blocks, block_size, logits_of=toy_logits):
        self.info = RunnerInfo("toy", VOCAB_SIZE, None, block_size, num_blocks, 1, "int")
        self.slots = [[None] * block_size for _ in range(num_blocks)]
        self.plans = []
        self._logits_of = logits_of

    def run(self, plan):
        self.plans.append([(span.start, len(span.token_ids)) for span in plan.spans])
        size = self.info.block_size
        for span in plan.spans:
            inputs = dict(enumerate(span.token_ids, span.start))
            for embeds in span.prompt_embeds:
                inputs.update(enumerate(map(int, embeds.rows[:, 0]), embeds.start))
            for position, token_id in inputs.items():
                block = self.slots[span.block_table[position // size]]
                block[position % size] = (token_id, span.adapter)
        rows = []
        for span in plan.spans:
            end = span.start + len(span.token_ids)
            stored = [self.slots[span.block_table[p // size]][p % size] for p in range(end)]
            assert {adapter for _, adapter in stored} == {span.adapter}
            tokens = [token_id for token_id, _ in stored]
            for length in range(end - span.num_outputs + 1, end + 1):
                rows.append(self._logits_of(tokens[:length], span.adapter))
        return StepResult(np.array(rows, np.float32))

    def copy_block(self, source, target):
        self.slots[target] = self.slots[source].copy()


def toy_engine(num_blocks=64, block_size=4, seqs=8, budget=64, logits_of=toy_logits, **blocks):
    runner = ToyRunner(num_blocks, block_size, logits_of)
    manager = BlockManager(num_blocks, block_size, **blocks)
    return Engine(runner, manager, StepLimits(seqs, budget, cheap_tokens=18), VOCAB_SIZE), runner


def drain(engine, max_steps=20_000):
    events = []
    for _ in range(max_steps):
        if not engine.num_requests:
            return events
        events += engine.step()
    raise AssertionError("the engine makes no progress")


def tokens_of(events, request_id, choice=0):
    return [
        event.token_id
        for event in events
        if isinstance(event, TokenChosen)
        and (event.request_id, event.choice) == (request_id, choice)
    ]
