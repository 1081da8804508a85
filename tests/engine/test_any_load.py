"""After any mix of submits, cancels and preemptions, on any pool and budget: every request ends
once, gives the answer that it gives alone, and every block is accounted for."""

import random
from collections import Counter
from functools import cache

import pytest

from despina.engine.beams import BeamSearch
from despina.engine.drafters import CopyingDrafter, OwnTokens
from despina.engine.draws import Draws
from despina.engine.events import Ended, PromptScored
from despina.engine.request import Guess, Request
from despina.engine.sampler import Sampler
from despina.kv_cache.spec import Group, KvLayout, Recurrent, SlidingWindow
from tests.support.toy_connector import ToyConnector
from tests.support.toy_runner import (
    DENSE,
    HYBRID,
    VOCAB_SIZE,
    WINDOWED,
    drain,
    tokens_of,
    toy_engine,
    toy_logits,
)

MAX_WIDTH = 3
MAX_LENGTH = 24
MODELS = {
    "dense": DENSE,
    "windowed": WINDOWED,
    "hybrid": HYBRID,
    "only windows": (Group(SlidingWindow(2), 2), Group(SlidingWindow(9), 3)),
    "only state": (Group(Recurrent(), 1),),
    "everything": (*WINDOWED, Group(Recurrent(), 5)),
}


class Gambler(CopyingDrafter):
    """Drafts the greedy continuation, with mistakes."""

    def __init__(self, rng):
        self.rng = rng

    def guess(self, sequence):
        tokens = sequence.token_ids.copy()
        for _ in range(self.rng.randint(0, MAX_LENGTH)):
            best = int(toy_logits(tokens, sequence.request.adapter).argmax())
            tokens.append(best if self.rng.random() < 0.8 else self.rng.randrange(VOCAB_SIZE))
            yield Guess(tokens[-1])


def make_request(seed, with_drafts):
    rng = random.Random(seed)
    stem = [rng.randrange(2)] * rng.choice([0, 4, 9])
    prompt = stem + [rng.randrange(3) for _ in range(rng.randint(1, 5))]
    n = rng.choice([1, 1, 1, MAX_WIDTH])
    if rng.random() < 0.2:
        search, drafters = BeamSearch(MAX_WIDTH, n, 1.0, []), []
    else:
        search = Draws(Sampler(temperature=rng.choice([0, 1]), seed=seed), [[]] * n)
        drafters = rng.choice([[], [Gambler(random.Random(seed))], [OwnTokens()]])
    return Request(
        str(seed),
        prompt,
        rng.choice([0, 1, 5, *[MAX_LENGTH - len(prompt)] * 4]),
        search,
        stop_token_ids=frozenset(rng.choice([[], [0]])),
        drafters=drafters if with_drafts else [],
        prompt_alternatives=rng.choice([None, None, 1]),
        adapter=rng.choice([None, None, "a"]),
        session_id=rng.choice([None, "s", "t", "u"]),
        priority=rng.randrange(3),
    )


def answer(events, request_id):
    scores = [
        score
        for event in events
        if isinstance(event, PromptScored) and event.request_id == request_id
        for score in event.scores
    ]
    return scores, [tokens_of(events, request_id, choice) for choice in range(MAX_WIDTH)]


@cache
def answer_alone(seed):
    engine, _ = toy_engine(is_enabled=False)
    engine.submit(make_request(seed, with_drafts=False))
    return answer(drain(engine), str(seed))


def run_random_load(seed, groups, stages):
    rng = random.Random(seed)
    block_size, budget = rng.choice([1, 2, 4]), rng.choice([1, 3, 16, 100, 100])
    least = MAX_WIDTH * KvLayout(groups, block_size, 0, 2).peak_bytes(MAX_LENGTH, budget)
    engine, runner = toy_engine(
        least + rng.choice([0, 0, 2, 100]),
        block_size,
        seqs=(seqs := rng.choice([1, 2, 5, 16, 16])),
        budget=budget,
        groups=groups,
        stages=stages,
        rewritten_tokens=2,
        draft_tokens=2 if rng.random() < 0.5 else MAX_LENGTH,
        is_enabled=rng.random() < 0.7,
        max_sessions=2,
        snapshot_interval=rng.choice([4, 8]),
        keeps_every_snapshot=rng.random() < 0.2,
    )
    store = ToyConnector(runner.kv)
    engine.kv_cache.loads.connectors = [store] * (rng.random() < 0.5)
    seeds = [seed * 100 + index for index in range(14)]
    requests = [make_request(each, with_drafts=True) for each in seeds]
    unsent, events, cancelled = requests.copy(), [], set()
    for _ in range(20_000):
        if not (unsent or engine.has_requests):
            break
        dice = rng.random()
        if unsent and dice < 0.7:
            engine.submit(unsent.pop())
        elif dice > 0.985:
            ended = engine.cancel(rng.choice(requests))
            cancelled |= {event.request_id for event in ended}
            events += ended
        else:
            store.deliver(rng.randrange(4), fails=rng.random() < 0.1)
            events += engine.step()
        engine.kv_cache.check_integrity(engine.scheduler.running)
        assert not any(sequence.is_admitted for sequence in engine.scheduler.waiting)
        assert runner.kv.resident_bytes() <= runner.kv.layout.budget_bytes

    endings = [event for event in events if isinstance(event, Ended)]
    assert Counter(event.request_id for event in endings) == {str(each): 1 for each in seeds}
    assert {event.request_id for event in endings if event.error} == cancelled
    assert engine.kv_cache.pool.available_bytes == runner.kv.layout.budget_bytes
    assert max(len(plan) for plan in runner.plans) <= seqs
    assert max(sum(length for _, length in plan) for plan in runner.plans) <= budget
    for each in seeds:
        if str(each) not in cancelled:
            assert answer(events, str(each)) == answer_alone(each)
    return Counter(engine.totals.model_dump(), loaded_tokens=store.num_loaded_tokens)


@pytest.mark.parametrize(
    ("model", "stages"), [*((model, 1) for model in MODELS), ("dense", 2), ("everything", 3)]
)
def test_any_load(model, stages):
    totals = sum((run_random_load(seed, MODELS[model], stages) for seed in range(20)), Counter())
    for name in ("preemptions", "prefix_cache_hits", "drafts_accepted", "loaded_tokens"):
        assert totals[name] > 0, f"the loads had no {name}"
