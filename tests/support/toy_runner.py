"""A model small enough to reason about, for testing the engine's bookkeeping.

Its "KV" for a token, like its state after one, is the whole sequence up to there. Every group must
tell the same story, and the logits depend on all of it. So one wrong, stale or wrongly shared slot
fails the run or changes the answer.
"""

import zlib
from dataclasses import replace
from functools import partial

import numpy as np

from despina.engine.engine import Engine
from despina.engine.events import TokenChosen
from despina.engine.pipelined import PipelinedEngine
from despina.engine.scheduler import StepLimits
from despina.kv_cache.manager import KvCacheManager
from despina.kv_cache.spec import FullAttention, Group, KvLayout, Recurrent, SlidingWindow
from despina.kv_cache.tables import CachePolicy
from despina.protocol.step import LOGGED, MAX_LOGGED, NO_BLOCK, StepResult
from despina.runners.interface import RunnerInfo
from despina.runners.isolated import IsolatedRunner

VOCAB_SIZE = 12
DENSE = (Group(FullAttention(), 1),)
WINDOWED = (Group(SlidingWindow(5), 3), Group(FullAttention(), 1))
HYBRID = (Group(FullAttention(), 1), Group(Recurrent(), 7))


def toy_logits(token_ids, adapter=None):
    seed = zlib.crc32(repr((list(token_ids), adapter)).encode())
    return np.random.default_rng(seed).normal(0, 2, VOCAB_SIZE).astype(np.float32)


class ToyKv:
    def __init__(self, layout):
        self.layout = layout
        shapes = [(layout.budget_bytes // size, layout.block_size) for _, size in layout.groups]
        self.pools = [np.full(shape, None) for shape in shapes]

    def resident_bytes(self):
        sizes = [size for _, size in self.layout.groups]
        counts = [np.not_equal(pool, None).any(axis=1).sum() for pool in self.pools]
        return np.dot(sizes, counts)

    def copy_block(self, group, source, target):
        self.pools[group][target] = self.pools[group][source]

    def touch_block(self, group, block):
        self.pools[group][block] = "touched"

    def discard_block(self, group, block):
        self.pools[group][block] = None

    def clear(self):
        for pool in self.pools:
            pool.fill(None)


class ToyRunner:
    def __init__(self, budget_bytes, block_size, logits_of=toy_logits, groups=DENSE, **layout):
        self.info = RunnerInfo("toy", VOCAB_SIZE, None, "int")
        self.kv = ToyKv(KvLayout(groups, block_size, budget_bytes, **layout))
        self.plans = []
        self._logits_of = logits_of

    def run(self, plan):
        self.plans.append([(span.start, len(span.token_ids)) for span in plan.spans])
        groups = list(enumerate(self.kv.layout.groups))
        # All write before any reads, as in the real operators.
        for span in plan.spans:
            [past] = {self._read(span, group, spec, span.start) for group, (spec, _) in groups}
            stories = [past := (*past, token_id) for token_id in _inputs(span)]
            for group, (spec, _) in groups:
                self._write(span, group, spec, stories)
        rows = []
        for span in plan.spans:
            end = span.start + len(span.token_ids)
            [(adapter, *tokens)] = {
                self._read(span, group, spec, end) for group, (spec, _) in groups
            }
            assert (adapter, len(tokens)) == (span.adapter, end)
            for length in range(end - span.num_outputs + 1, end + 1):
                rows.append(self._logits_of(tokens[:length], adapter))
        return StepResult(np.array(rows, np.float32).reshape(len(rows), -1 if rows else VOCAB_SIZE))

    def _read(self, span, group, spec, length):
        """The adapter, and then the first `length` tokens."""
        table, pool, size = (
            span.block_tables[group],
            self.kv.pools[group],
            self.kv.layout.block_size,
        )
        if not length:
            return (span.adapter,)
        if spec == Recurrent():
            if length == span.start:
                return pool[_checked(table[0]), 0][table[1]]
            targets = [each for each in table[2:] if each != NO_BLOCK]
            return pool[[each for each in targets if each != LOGGED][-1], 0][-1]
        first = max(0, span.start + 1 - getattr(spec, "window", span.start + 1))
        seen = [pool[_checked(table[p // size]), p % size] for p in range(first, length)]
        for position, story in enumerate(seen, first):
            assert story[position + 1 :] == seen[-1][position + 1 : position + 2]
            assert position % size or story == seen[-1][: position + 2]
        return seen[-1]

    def _write(self, span, group, spec, stories):
        table, pool, size = (
            span.block_tables[group],
            self.kv.pools[group],
            self.kv.layout.block_size,
        )
        log = None
        for position, story in enumerate(stories, span.start):
            if spec != Recurrent():
                pool[_checked(table[position // size]), position % size] = story
            elif (target := table[2 + position - span.start]) == NO_BLOCK:
                log = None
            elif target == LOGGED:
                log.append(story)
                assert len(log) <= 1 + MAX_LOGGED
            else:
                assert target != table[0]
                pool[target, 0] = log = [story]


class ToyPipeline(ToyRunner):
    """It runs each step as it is submitted, which is the order in which real stages would."""

    is_broken = False

    def __init__(self, num_stages, *arguments, **layout):
        super().__init__(*arguments, **layout)
        self.info = replace(self.info, stage_layers=(1,) * num_stages)
        #: For each step, how many were in flight once it had been submitted.
        self.depths = []
        self._num_in_flight = 0

    def submit(self, plan):
        result = self.run(plan)
        self._num_in_flight += 1
        self.depths.append(self._num_in_flight)

        def finish():
            self._num_in_flight -= 1
            return result

        return finish


def _inputs(span):
    inputs = dict(enumerate(span.token_ids, span.start))
    for embeds in span.prompt_embeds:
        inputs.update(enumerate(map(int, embeds.rows[:, 0]), embeds.start))
    return inputs.values()


def _checked(block):
    assert block != NO_BLOCK
    return block


def toy_engine(
    num_blocks=64,
    block_size=4,
    seqs=8,
    budget=64,
    logits_of=toy_logits,
    groups=DENSE,
    rewritten_tokens=16,
    cheap_tokens=18,
    draft_tokens=None,
    stages=1,
    is_isolated=False,
    **policy,
):
    """A dense model's block is one byte, so `num_blocks` is the budget in bytes."""
    runner_type = partial(ToyPipeline, stages) if stages > 1 else ToyRunner
    runner = runner_type(
        num_blocks, block_size, logits_of, groups, rewritten_tokens=rewritten_tokens
    )
    limits = StepLimits(seqs, budget, cheap_tokens, draft_tokens, is_isolated)
    step_tokens = max(limits.max_span_tokens, block_size if is_isolated else 1)
    kv_cache = KvCacheManager(runner.kv, CachePolicy(step_tokens=step_tokens, **policy))
    driven = IsolatedRunner(runner) if is_isolated else runner
    return (PipelinedEngine if stages > 1 else Engine)(driven, kv_cache, limits, VOCAB_SIZE), runner


def drain(engine, max_steps=20_000):
    events = []
    for _ in range(max_steps):
        if not engine.has_requests:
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
