import numpy as np
import pytest

from despina.engine.draft_model import CATCH_UP_TOKENS, DraftModel
from despina.engine.drafters import EditCursor, OwnTokens, Paced, Reference
from despina.engine.draws import Draws
from despina.engine.request import Request, SchedulingKey, Sequence
from tests.support.toy_runner import DENSE, HYBRID, VOCAB_SIZE, drain, tokens_of, toy_engine


def sequence_of(prompt, output):
    request = Request("a", prompt, 99, Draws())
    return Sequence(
        request, prompt + output, scheduling_key=SchedulingKey(0, 0, 0), output_ids=output
    )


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
    assert OwnTokens().propose(sequence_of(tokens[:-1], tokens[-1:]), 3) == draft


def test_a_reference_is_found_from_the_first_token_on():
    drafter = Reference([5, 6, 7, 8, 9, 10])
    assert drafter.propose(sequence_of([1], [5]), 2) == [6, 7]
    assert drafter.propose(sequence_of([1], [0, 0, 7, 8, 9]), 2) == [10]


def test_a_cursor_keeps_its_place_where_the_reference_repeats_itself():
    reference = [1, 2, 3, 4, 1, 2, 3, 5, 6, 7, 8, 9]
    drafter = EditCursor(reference)
    assert drafter.propose(sequence_of([0], [1, 2, 3, 4, 0]), 2) == []
    assert drafter.propose(sequence_of([0], [1, 2, 3, 4, 0, 1, 2, 3]), 2) == [5, 6]
    assert drafter.propose(sequence_of([0], [1, 2, 3, 4, 0, 1, 2, 3, 6, 7]), 2) == [8, 9]


def generate(drafter, logits_of, count=60):
    engine, _ = toy_engine(logits_of=logits_of)
    engine.submit(request := Request("a", [0], count, Draws(), drafter=drafter))
    return tokens_of(drain(engine), "a"), request.stats


def counting(token_ids, adapter):
    return np.eye(VOCAB_SIZE)[(token_ids[-1] + 1) % 5]


def test_drafts_grow_while_they_are_right():
    tokens, stats = generate(Paced([OwnTokens()], 16), counting)
    assert tokens == [1, 2, 3, 4, 0] * 12
    assert stats.steps <= 13
    assert stats.drafts_accepted == stats.drafts_offered == 60 - stats.steps


def test_drafts_rest_while_they_are_wrong():
    class AlwaysWrong:
        def propose(self, sequence, max_tokens):
            return [9] * max_tokens

    tokens, stats = generate(Paced([AlwaysWrong()], 16), counting)
    assert tokens == [1, 2, 3, 4, 0] * 12
    assert stats.drafts_accepted == 0
    assert 0 < stats.drafts_offered < 30


def draft_model(**toy):
    small, runner = toy_engine(budget=CATCH_UP_TOKENS, logits_of=counting, **toy)
    return DraftModel(runner, small.kv_cache, VOCAB_SIZE, 10_000), runner


@pytest.mark.parametrize("groups", [DENSE, HYBRID], ids=["dense", "hybrid"])
def test_a_draft_model_that_agrees_saves_steps(groups):
    drafter, runner = draft_model(num_blocks=500, groups=groups)
    tokens, stats = generate(Paced([drafter], 4), counting)
    assert tokens == [1, 2, 3, 4, 0] * 12
    assert stats.steps <= 14
    assert sum(length for [(_, length)] in runner.plans) < 2 * 60


def test_two_long_prompts_do_not_thrash_a_draft_pool_that_holds_one():
    drafter, runner = draft_model(num_blocks=100, block_size=16)
    engine, _ = toy_engine(num_blocks=400, block_size=16, budget=4096, logits_of=counting)
    requests = [
        Request(str(each), [each] * 1400, 100, Draws(), drafter=Paced([drafter], 4))
        for each in (1, 2)
    ]
    for request in requests:
        engine.submit(request)
    drain(engine)
    assert all(request.stats.drafts_accepted > 30 for request in requests)
    assert sum(length for [(_, length)] in runner.plans) < 2 * (1400 + 2 * 100)


class Counter:
    def propose(self, sequence, max_tokens):
        return [(sequence.token_ids[-1] + 1 + ahead) % 5 for ahead in range(max_tokens)]


@pytest.mark.parametrize(("is_asked_for", "longest_step"), [(True, 5 * 17), (False, 8)])
def test_a_draft_length_that_was_asked_for_holds_in_a_crowd(is_asked_for, longest_step):
    engine, runner = toy_engine(
        200, budget=None, logits_of=counting, cheap_tokens=8, allows_costly_drafts=is_asked_for
    )
    for each in range(5):
        engine.submit(Request(str(each), [0], 100, Draws(), drafter=Paced([Counter()], 16)))
    drain(engine)
    assert max(sum(length for _, length in plan) for plan in runner.plans) == longest_step


def test_a_drafter_that_raises_costs_only_its_drafts(caplog):
    class Broken:
        def propose(self, sequence, max_tokens):
            raise ValueError("no idea")

    assert generate(Broken(), counting)[0] == [1, 2, 3, 4, 0] * 12
    assert caplog.text.count("A drafter failed") == 1
