from itertools import islice

import numpy as np
import pytest

from despina.engine.draft_model import CATCH_UP_TOKENS, DraftModel
from despina.engine.drafters import EditCursor, OwnTokens, Reference
from despina.engine.draws import Draws
from despina.engine.request import Request, SchedulingKey, Sequence
from tests.support.toy_runner import DENSE, HYBRID, VOCAB_SIZE, drain, tokens_of, toy_engine


def sequence_of(prompt, output):
    request = Request("a", prompt, 99, Draws())
    return Sequence(
        request, prompt + output, scheduling_key=SchedulingKey(0, 0, 0), output_ids=output
    )


def drafted(drafter, sequence, length):
    return [guess.token_id for guess in islice(drafter.guess(sequence), length)]


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3, 4, 5, 6, 9, 1, 2, 3], [4, 5, 6]),
        ([1, 2, 3, 4, 9, 1, 2, 3, 5, 6, 7, 1, 2, 3], [5, 6, 7]),
        ([7, 8, 9, 1, 2, 3, 4, 0, 0, 1, 2, 3, 5, 7, 8, 9, 1, 2, 3], [4, 0, 0]),
        ([1, 2, 1, 2, 1], [2, 1, 2]),
        ([1, 2, 3, 4, 2, 3], []),
        # As bytes, 256 is 1 shifted by one place.
        ([0, 256, 256, 256, 0, 5, 1, 1, 1], []),
    ],
)
def test_lookup_continues_the_longest_and_then_the_latest_match(tokens, draft):
    assert drafted(OwnTokens(), sequence_of(tokens[:-1], tokens[-1:]), 3) == draft


def test_a_reference_is_found_from_the_first_token_on():
    drafter = Reference([5, 6, 7, 8, 9, 10])
    assert drafted(drafter, sequence_of([1], [5]), 2) == [6, 7]
    assert drafted(drafter, sequence_of([1], [0, 0, 7, 8, 9]), 2) == [10]


def test_a_cursor_keeps_its_place_where_the_reference_repeats_itself():
    reference = [1, 2, 3, 4, 1, 2, 3, 5, 6, 7, 8, 9]
    drafter = EditCursor(reference)
    assert drafted(drafter, sequence_of([0], [1, 2, 3, 4, 0]), 2) == []
    assert drafted(drafter, sequence_of([0], [1, 2, 3, 4, 0, 1, 2, 3]), 2) == [5, 6]
    assert drafted(drafter, sequence_of([0], [1, 2, 3, 4, 0, 1, 2, 3, 6, 7]), 2) == [8, 9]


def generate(drafter, logits_of, length=4):
    engine, _ = toy_engine(logits_of=logits_of, draft_tokens=length)
    engine.submit(request := Request("a", [0], 60, Draws(), drafters=[drafter]))
    return tokens_of(drain(engine), "a"), request.stats


def counting(token_ids, adapter):
    return np.eye(VOCAB_SIZE)[(token_ids[-1] + 1) % 5]


def test_a_lookup_follows_a_loop():
    tokens, stats = generate(OwnTokens(), counting, 16)
    assert tokens == [1, 2, 3, 4, 0] * 12
    assert stats.steps <= 13
    assert stats.drafts_accepted == stats.drafts_offered == 60 - stats.steps


def draft_model(**toy):
    small, runner = toy_engine(budget=CATCH_UP_TOKENS, logits_of=counting, **toy)
    return DraftModel(runner, small.kv_cache, VOCAB_SIZE, 10_000), runner


@pytest.mark.parametrize("groups", [DENSE, HYBRID], ids=["dense", "hybrid"])
def test_a_draft_model_that_agrees_saves_steps(groups):
    drafter, runner = draft_model(num_blocks=500, groups=groups)
    tokens, stats = generate(drafter, counting)
    assert tokens == [1, 2, 3, 4, 0] * 12
    assert stats.steps <= 14
    assert sum(length for [(_, length)] in runner.plans) < 2 * 60


@pytest.mark.parametrize("groups", [DENSE, HYBRID], ids=["dense", "hybrid"])
def test_a_draft_model_makes_one_pass_for_each_depth_whatever_the_crowd(groups):
    drafter, runner = draft_model(num_blocks=2000, groups=groups)
    engine, _ = toy_engine(num_blocks=500, logits_of=counting, draft_tokens=4)
    for first in range(5):
        # Another drafter comes before it in some requests, and has nothing to say.
        drafters = [Reference([])] * (first % 2) + [drafter]
        engine.submit(Request(str(first), [first], 21, Draws(), drafters=drafters))
    events = drain(engine)
    assert tokens_of(events, "3") == [(4 + at) % 5 for at in range(21)]
    assert engine.totals.drafts_accepted == engine.totals.drafts_offered == 5 * 16
    assert [len(plan) for plan in runner.plans] == [5] * 16


def test_a_strict_lookup_leaves_short_matches_to_a_model():
    run = list(range(12))
    assert drafted(OwnTokens(is_strict=True), sequence_of([*run, 20, 21], run), 2) == [20, 21]
    assert drafted(OwnTokens(is_strict=True), sequence_of([*run, 20, 21], run[1:]), 2) == []


def test_two_long_prompts_do_not_thrash_a_draft_pool_that_holds_one():
    drafter, runner = draft_model(num_blocks=100, block_size=16)
    engine, _ = toy_engine(
        num_blocks=400, block_size=16, budget=4096, logits_of=counting, draft_tokens=4
    )
    requests = [
        Request(str(each), [each] * 1400, 100, Draws(), drafters=[drafter]) for each in (1, 2)
    ]
    for request in requests:
        engine.submit(request)
    drain(engine)
    assert all(request.stats.drafts_accepted > 30 for request in requests)
    assert sum(length for plan in runner.plans for _, length in plan) < 2 * (1400 + 2 * 100)


def test_a_drafter_that_raises_costs_only_its_drafts(caplog):
    class Broken:
        def propose(self, sequences, offer):
            raise ValueError("no idea")

    assert generate(Broken(), counting)[0] == [1, 2, 3, 4, 0] * 12
    assert caplog.text.count("A drafter failed") == 1
