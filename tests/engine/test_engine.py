import numpy as np
import pytest

from despina.engine.draws import Draws
from despina.engine.events import Ended, TokenChosen
from despina.engine.request import Request
from despina.engine.sampler import Sampler
from despina.engine.selftest import is_batch_invariant
from despina.errors import ErrorCode, RequestError
from despina.protocol.step import PromptEmbeds, StepResult
from tests.support.toy_runner import VOCAB_SIZE, ToyRunner, drain, tokens_of, toy_engine, toy_logits


def greedy(id, prompt, max_tokens=6, **fields):
    return Request(id, list(prompt), max_tokens, Draws(), **fields)


def run(engine, *requests):
    for request in requests:
        engine.submit(request)
    return drain(engine)


def plain_loop(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(toy_logits(tokens).argmax()))
    return tokens[len(prompt) :]


def errors(events):
    return {
        each.request_id: each.error for each in events if isinstance(each, Ended) and each.error
    }


def test_prompt_tokens_are_counted_as_they_are_computed():
    engine, _ = toy_engine(budget=4)
    engine.submit(greedy("a", range(10), 2))
    counts = []
    while engine.has_requests:
        engine.step()
        counts.append(engine.totals.prompt_tokens)
    assert counts == [4, 8, 10, 10]


def test_greedy_tokens_are_those_of_a_plain_loop():
    engine, _ = toy_engine(budget=3)
    assert tokens_of(run(engine, greedy("a", range(10), 9)), "a") == plain_loop(range(10), 9)


def test_a_stop_token_wins_over_the_length_limit():
    first = plain_loop([1], 1)[0]
    engine, _ = toy_engine()
    events = run(
        engine, greedy("stop", [1], 1, stop_token_ids=frozenset({first})), greedy("cut", [1], 1)
    )
    finishes = {each.request_id: each.finish for each in events if isinstance(each, TokenChosen)}
    assert finishes == {"stop": "stop", "cut": "length"}


def test_a_stream_gets_a_token_in_every_step_of_a_long_prefill():
    engine, runner = toy_engine(budget=8)
    engine.submit(greedy("stream", [1], 20, priority=1))
    engine.step()
    run(engine, greedy("long", [2] * 21, 1))
    assert [sorted(length for _, length in plan) for plan in runner.plans[1:4]] == [[1, 7]] * 3


def test_the_default_budget_shrinks_while_a_reply_streams():
    engine, runner = toy_engine(num_blocks=500, budget=None)
    engine.submit(greedy("first", [1] * 500, 3))
    engine.step()
    engine.submit(greedy("second", [2] * 500, 1))
    engine.step()
    assert runner.plans[0] == [(0, 500)]
    assert sum(length for _, length in runner.plans[1]) < 100


def test_a_lower_priority_number_is_served_first():
    engine, _ = toy_engine(seqs=1)
    events = run(engine, *(greedy(str(rank), [1], priority=rank) for rank in (2, 0, 1)))
    assert [each.request_id for each in events if isinstance(each, Ended)] == ["0", "1", "2"]


def test_an_urgent_newcomer_passes_a_prompt_that_is_under_way():
    engine, runner = toy_engine(budget=8)
    engine.submit(greedy("long", [1] * 100, 1, priority=1))
    engine.step()
    run(engine, greedy("urgent", [2] * 5, 1))
    assert sorted(runner.plans[1]) == [(0, 5), (8, 3)]


@pytest.mark.parametrize(("ahead", "is_served_at_once"), [(0, True), (20, False)])
def test_an_urgent_newcomer_takes_the_blocks_of_others_unless_that_is_in_vain(
    ahead, is_served_at_once
):
    engine, _ = toy_engine(num_blocks=10)
    streams = [greedy(str(each), [each] * 12, 4, priority=1) for each in (1, 2, 3)]
    if ahead:
        streams[1:] = [greedy("ahead", [5] * ahead, 4, priority=-1)]
    for stream in streams:
        engine.submit(stream)
    events = engine.step()
    engine.submit(greedy("urgent", [4] * 21, 1))
    events += engine.step()
    assert bool(tokens_of(events, "urgent")) == is_served_at_once
    assert bool(engine.totals.preemptions) == is_served_at_once
    assert tokens_of(events + drain(engine), "1") == plain_loop([1] * 12, 4)


def test_choices_share_one_prefill_and_differ():
    engine, runner = toy_engine()
    events = run(engine, Request("a", [1] * 10, 8, Draws(Sampler(temperature=2), [[]] * 3)))
    assert runner.plans[0] == [(0, 10)]
    assert all(start >= 10 for plan in runner.plans[1:] for start, _ in plan)
    assert len({tuple(tokens_of(events, "a", choice)) for choice in range(3)}) == 3


def test_stopping_one_choice_leaves_the_other():
    engine, _ = toy_engine()
    engine.submit(request := Request("a", [1], 5, Draws(processors=[[], []])))
    events = engine.step() + engine.stop_choice(request, 0) + drain(engine)
    assert [len(tokens_of(events, "a", choice)) for choice in (0, 1)] == [1, 5]


def test_a_small_pool_preempts_and_counts_what_it_cost():
    engine, _ = toy_engine(num_blocks=6, is_enabled=False)
    older, younger = greedy("older", [1] * 4, 16), greedy("younger", [2] * 4, 16)
    events = run(engine, older, younger)
    assert tokens_of(events, "younger") == plain_loop([2] * 4, 16)
    assert (older.stats.preemptions, older.stats.recomputed_tokens) == (0, 0)
    assert (younger.stats.preemptions, younger.stats.recomputed_tokens) == (1, 12)


@pytest.mark.parametrize(
    ("fields", "cached"),
    [({}, 8), ({"cache_salt": "x"}, 0), ({"adapter": "x"}, 0), ({"prompt_alternatives": 0}, 0)],
)
def test_what_a_repeated_prompt_finds_in_the_cache(fields, cached):
    engine, _ = toy_engine()
    run(engine, greedy("first", range(12)))
    run(engine, again := greedy("again", range(12), **fields))
    assert again.stats.cached_tokens == cached


def test_prompt_embeds_replace_their_tokens_and_keep_their_blocks_apart():
    def with_picture(value):
        rows = np.full((6, 1), value, np.float32)
        return greedy("a", [1] * 14, prompt_embeds=[PromptEmbeds(5, 6, bytes([value]), rows)])

    engine, _ = toy_engine(budget=3)
    for value, cached in [(7, 0), (8, 4), (7, 12)]:
        events = run(engine, request := with_picture(value))
        assert tokens_of(events, "a") == plain_loop([1] * 5 + [value] * 6 + [1] * 3, 6)
        assert request.stats.cached_tokens == cached


@pytest.mark.parametrize(("keep", "cached"), [(None, 0), ("session", 8), ("pin", 8), ("drop", 0)])
def test_a_session_or_a_pin_outlasts_other_cached_blocks(keep, cached):
    engine, _ = toy_engine(num_blocks=8)
    session_id = "s" if keep in ("session", "drop") else None
    run(engine, greedy("first", [1] * 9, 1, session_id=session_id, is_pinned=keep == "pin"))
    if keep == "drop":
        engine.kv_cache.sessions.drop("s")
    for token_id in range(2, 8):
        run(engine, greedy("other", [token_id] * 9, 1))
    run(engine, again := greedy("again", [1] * 9, 1))
    assert again.stats.cached_tokens == cached


def test_a_session_gives_way_to_a_request_that_needs_the_whole_pool():
    engine, _ = toy_engine(num_blocks=8)
    run(engine, greedy("first", [1] * 20, 1, session_id="s"))
    assert engine.kv_cache.sessions.sizes() == {"s": 5}
    assert len(tokens_of(run(engine, greedy("big", [2] * 22, 10)), "big")) == 10
    assert engine.kv_cache.sessions.sizes() == {"s": 0}


def test_a_request_that_breaks_the_model_ends_alone():
    def fragile(token_ids, adapter):
        if token_ids[0] == 9:
            raise ValueError("no nines")
        return toy_logits(token_ids) * (np.nan if token_ids[0] == 8 else 1)

    engine, _ = toy_engine(logits_of=fragile)
    events = run(engine, greedy("raises", [9]), greedy("fine", [1]), greedy("nan", [8]))
    assert {id: error.code for id, error in errors(events).items()} == {
        "raises": ErrorCode.INTERNAL,
        "nan": ErrorCode.INTERNAL,
    }
    assert tokens_of(events, "fine") == plain_loop([1], 6)
    assert engine.kv_cache.pool.held_bytes == 0


def test_logits_beyond_the_vocabulary_are_never_chosen():
    engine, _ = toy_engine(logits_of=lambda ids, _: np.append(toy_logits(ids), 99))
    assert tokens_of(run(engine, greedy("a", [1])), "a") == plain_loop([1], 6)


def test_a_request_that_could_never_fit_is_refused():
    engine, _ = toy_engine(num_blocks=2)
    with pytest.raises(RequestError, match="KV pool"):
        engine.submit(greedy("a", [1] * 4, 5))


def test_the_self_test_notices_a_runner_whose_arithmetic_depends_on_the_batch():
    class Drifting(ToyRunner):
        def run(self, plan):
            return StepResult(super().run(plan).logits + np.float32(1e-6 * len(plan.spans)))

    assert is_batch_invariant(ToyRunner(4, 16), VOCAB_SIZE, 100)
    assert not is_batch_invariant(Drifting(4, 16), VOCAB_SIZE, 100)


def test_the_self_test_notices_a_fault_past_the_first_attention_chunk():
    class Misaligned(ToyRunner):
        def run(self, plan):
            is_wrong = plan.spans[-1].start > 128
            return StepResult(super().run(plan).logits + np.float32(1e-6 * is_wrong))

    assert not is_batch_invariant(Misaligned(64, 16), VOCAB_SIZE, 2048)
