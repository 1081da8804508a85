"""What windows and recurrent state hold, and what a later prompt finds of them."""

import random

import numpy as np
import pytest

from despina.engine.draws import Draws
from despina.engine.request import Request
from despina.kv_cache import pool
from despina.kv_cache.spec import FullAttention, Group, KvLayout, Recurrent, SlidingWindow
from despina.protocol.step import StepResult
from tests.support.toy_connector import ToyConnector
from tests.support.toy_runner import VOCAB_SIZE, drain, tokens_of, toy_engine

GEMMA_3 = (Group(SlidingWindow(1024), 5), Group(FullAttention(), 1))
WINDOWED = (Group(SlidingWindow(40), 5), Group(FullAttention(), 1))
HYBRID = (Group(FullAttention(), 1), Group(Recurrent(), 50))
MAMBA = (Group(Recurrent(), 50),)
STATEFUL = pytest.mark.parametrize("groups", [HYBRID, MAMBA], ids=["hybrid", "only state"])


def words(seed, count):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=count)


def engine_of(groups, budget_bytes=5000, **options):
    return toy_engine(budget_bytes, block_size=16, budget=100, groups=groups, **options)[0]


def ask(engine, prompt, max_tokens=1, **fields):
    """The reply, and how many tokens of the prompt were cached."""
    engine.submit(request := Request("a", prompt, max_tokens, Draws(), **fields))
    return tokens_of(drain(engine), "a"), request.stats.cached_tokens


def num_snapshots(engine):
    return engine.kv_cache.pool.num_idle(len(engine.kv_cache.layout.groups) - 1)


def test_gemma_3_holds_under_30_percent_of_its_tokens_all_through_a_long_prompt():
    every_token = 6 * 32_000 // 16
    engine, runner = toy_engine(every_token, block_size=16, budget=None, groups=GEMMA_3)
    held = []

    def run(plan):
        held.append(every_token - engine.kv_cache.pool.available_bytes)
        return StepResult(np.zeros((plan.spans[0].num_outputs, VOCAB_SIZE), np.float32))

    runner.run = run
    ask(engine, words(0, 32_000))
    assert len(held) == 63
    assert max(held) < 0.25 * every_token


def test_the_longest_context_counts_a_window_once():
    layout = KvLayout(GEMMA_3, 16, budget_bytes=int(0.3 * 6 * 32_000 / 16))
    assert layout.max_tokens(step_tokens=512) > 32_000


def test_a_sequence_of_the_longest_length_runs_in_its_budget():
    engine = engine_of(WINDOWED, budget_bytes=85)
    assert (longest := engine.kv_cache.max_tokens()) == 25 * 16
    assert len(ask(engine, words(0, longest - 50), 50)[0]) == 50


def test_a_hit_needs_only_the_last_window():
    engine = engine_of(WINDOWED, budget_bytes=100)
    reply, _ = ask(engine, prompt := words(0, 400), 60)
    assert ask(engine, prompt + reply + words(1, 5))[1] == 448
    assert ask(engine, prompt[:-16] + words(2, 30))[1] >= 368
    assert ask(engine, prompt[:100] + words(3, 5))[1] == 0


def test_with_room_to_spare_a_window_is_found_anywhere():
    engine = engine_of(WINDOWED)
    ask(engine, prompt := words(0, 400))
    assert ask(engine, prompt[:100] + words(3, 5))[1] == 96


@STATEFUL
@pytest.mark.parametrize("seed", range(4))
def test_a_next_turn_recomputes_at_most_128_old_tokens(groups, seed):
    rng = random.Random(seed)
    prompt, length = words(seed, rng.randint(200, 300)), rng.choice([5, 40, 70, 200])
    for dropped in (0, 3, 16, length, length + rng.randint(1, 15), length + 16):
        engine = engine_of(groups)
        old = (prompt + ask(engine, prompt, length)[0])[: len(prompt) + length - dropped]
        assert len(old) - ask(engine, old + words(99, rng.choice([0, 20])))[1] <= 128


@STATEFUL
def test_a_long_reply_leaves_few_snapshots(groups):
    few, every = engine_of(groups), engine_of(groups, keeps_every_snapshot=True)
    for engine in (few, every):
        ask(engine, words(0, 300), 200)
    assert num_snapshots(few) == 2
    assert num_snapshots(every) == 1 + 499 // 64


@STATEFUL
@pytest.mark.parametrize("opening", [0, 10], ids=["", "the first two begin alike"])
def test_the_third_conversation_does_not_compute_a_shared_system_prompt(groups, opening):
    engine, system = engine_of(groups), words(0, 300)
    ask(engine, system + [0] * opening + words(1, 90))
    ask(engine, system + [0] * opening + words(2, 90))
    assert ask(engine, [*system, 1, *words(3, 90)])[1] == 288


@STATEFUL
@pytest.mark.parametrize("kept", [{"session_id": "s"}, {"is_pinned": True}], ids=str)
def test_a_sessions_or_a_tasks_snapshot_outlasts_others(groups, kept):
    engine, prompt = engine_of(groups, budget_bytes=400), words(0, 100)
    ask(engine, prompt, 0, **kept)
    for seed in range(1, 12):
        ask(engine, words(seed, 100))
    assert ask(engine, prompt + words(20, 9))[1] == (96 if "is_pinned" in kept else 80)


@pytest.mark.parametrize("groups", [WINDOWED, HYBRID], ids=["windowed", "hybrid"])
def test_a_connector_brings_back_what_was_evicted(groups):
    engine, runner = toy_engine(200, block_size=16, budget=100, groups=groups)
    engine.kv_cache.loads.connectors = [store := ToyConnector(runner.kv)]
    reply, _ = ask(engine, prompt := words(0, 300), 9)
    for seed in range(1, 9):
        ask(engine, words(seed, 300))
    engine.submit(Request("a", prompt, 9, Draws()))
    assert (engine.step(), engine.is_blocked) == ([], True)
    store.deliver(100)
    assert tokens_of(drain(engine), "a") == reply
    assert store.num_loaded_tokens >= 272


@pytest.mark.parametrize(
    ("budget", "most_bytes", "expected"), [(99, 99, 8), (11, 99, 4), (99, 3, 3)]
)
def test_spare_blocks_stop_at_the_largest_load_so_far_the_budget_or_their_limit(
    monkeypatch, budget, most_bytes, expected
):
    monkeypatch.setattr(pool, "_MAX_SPARE_BYTES", most_bytes)
    engine, runner = toy_engine(budget, block_size=16, groups=(Group(FullAttention(), 1),))
    blocks = engine.kv_cache.pool
    assert not blocks.add_spare()
    reply, _ = ask(engine, prompt := words(0, 7 * 16 + 1))
    while blocks.add_spare():
        blocks.check_integrity([])
    assert runner.kv.resident_bytes() == 7 + expected
    ask(engine, words(1, 16 * expected - 1))
    assert runner.kv.resident_bytes() == 7 + expected
    assert ask(engine, prompt) == (reply, 7 * 16)
