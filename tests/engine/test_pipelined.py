"""That the stages are kept busy. test_any_load.py checks that the answers do not change."""

from despina.engine.draws import Draws
from despina.engine.events import Ended
from despina.engine.request import Request
from despina.engine.sampler import Sampler
from despina.errors import ErrorCode, RequestError
from tests.support.toy_runner import drain, tokens_of, toy_engine


def request(name, prompt, max_tokens):
    return Request(name, prompt, max_tokens, Draws(Sampler(temperature=0)))


def answer_alone(prompt, max_tokens):
    engine, _ = toy_engine()
    engine.submit(request("alone", prompt, max_tokens))
    return tokens_of(drain(engine), "alone")


def test_streams_that_arrive_together_are_spread_evenly_over_the_stages():
    engine, runner = toy_engine(256, seqs=16, stages=3)
    for index in range(12):
        engine.submit(request(str(index), [index], 10))
    drain(engine)
    assert [len(plan) for plan in runner.plans] == [12] + [4] * 27
    assert set(runner.depths[3:]) == {3}


def test_a_prompts_chunks_follow_each_other_through_the_stages():
    engine, runner = toy_engine(budget=8, stages=3)
    engine.submit(request("long", [1] * 40, 1))
    drain(engine)
    assert runner.depths == [1, 2, 3, 3, 3]


def test_a_long_prompt_does_not_silence_a_later_stream():
    engine, _ = toy_engine(256, budget=8, stages=2)
    stream, long = request("stream", [2], 5), request("long", [1] * 400, 1)
    stream.priority = 1
    engine.submit(stream)
    events = engine.step() + engine.step()
    engine.submit(long)
    events += drain(engine)
    assert [each.request_id for each in events if isinstance(each, Ended)] == ["stream", "long"]


def test_a_step_that_fails_in_the_first_stage_ends_only_its_culprit():
    engine, runner = toy_engine(stages=2)
    run = runner.run
    runner.run = lambda plan: (
        1 / 0 if any(11 in each.token_ids for each in plan.spans) else run(plan)
    )
    engine.submit(request("good", [3], 1))
    engine.submit(request("bad", [11], 1))
    events = drain(engine)
    assert {each.request_id for each in events if isinstance(each, Ended) and each.error} == {"bad"}
    assert tokens_of(events, "good") == answer_alone([3], 1)


def test_a_stage_that_is_lost_under_a_prompts_chunks_gives_no_token():
    engine, runner = toy_engine(budget=8, stages=2)
    engine.submit(request("long", [1] * 20, 5))
    events = engine.step() + engine.step()

    def lost(plan):
        raise RequestError(ErrorCode.UNAVAILABLE, "Stage 1 was lost.")

    runner.run = lost
    [ended] = events + drain(engine)
    assert ended.error.code is ErrorCode.UNAVAILABLE
