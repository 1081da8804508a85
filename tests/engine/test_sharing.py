"""One request's slow work holds up no other, and changes no answer."""

import itertools
import threading
from concurrent.futures import Future

import pytest

from despina.engine import sharing
from despina.engine.drafters import Reference
from despina.engine.draws import Draws
from despina.engine.request import Request
from tests.support.toy_runner import drain, tokens_of, toy_engine


def request(id, search=None, **fields):
    return Request(id, [1, 2, 3], 6, search or Draws(), **fields)


def plain_reply():
    engine, _ = toy_engine()
    engine.submit(request("a"))
    return tokens_of(drain(engine), "a")


class HeldWork:
    def __init__(self):
        self.futures = []

    def __call__(self, output_ids):
        self.futures.append(Future())
        return self.futures[-1]


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("draft_tokens", [None, 4])
def test_a_sequence_sits_out_until_what_it_awaits_has_come(monkeypatch, stages, draft_tokens):
    monkeypatch.setattr(sharing, "_LEAST_PATIENCE_SECONDS", 0)
    engine, _ = toy_engine(stages=stages, draft_tokens=draft_tokens)
    work, wakings, events = HeldWork(), [], []
    engine.on_ready = lambda: wakings.append(len(work.futures))
    drafters = [Reference(plain_reply())] if draft_tokens else []
    engine.submit(request("slow", Draws(look_aheads=[work]), drafters=drafters))
    engine.submit(request("other"))

    for num_tokens in range(1, 6):
        events += engine.step()
        while not engine.is_blocked:
            events += engine.step()
        assert tokens_of(events, "other") == plain_reply()
        assert len(tokens_of(events, "slow")) == num_tokens
        work.futures[-1].set_result(None)
    assert wakings == [1, 2, 3, 4, 5]
    assert tokens_of(events + drain(engine), "slow") == plain_reply()


def test_work_that_comes_in_time_costs_no_step_and_no_draft(monkeypatch):
    def soon(output_ids):
        threading.Timer(0.001, (future := Future()).set_result, [None]).start()
        return future

    def num_steps(search):
        engine, runner = toy_engine(draft_tokens=3)
        engine.submit(request("a", search, drafters=[Reference(plain_reply())]))
        assert tokens_of(drain(engine, max_steps=7), "a") == plain_reply()
        return len(runner.plans)

    for name in ("_LEAST_PATIENCE_SECONDS", "_MOST_PATIENCE_SECONDS"):
        monkeypatch.setattr(sharing, name, 100)
    assert num_steps(Draws(look_aheads=[soon])) == num_steps(Draws()) < 6


def test_the_work_of_a_cancelled_request_is_dropped():
    engine, _ = toy_engine()
    engine.submit(leaving := request("a", Draws(look_aheads=[work := HeldWork()])))
    engine.step()
    engine.cancel(leaving)
    assert [each.cancelled() for each in work.futures] == [True]


@pytest.fixture
def costly_draws(monkeypatch):
    clock = itertools.count(step=0.04)
    monkeypatch.setattr("despina.engine.engine.time.thread_time", lambda: next(clock))


@pytest.mark.parametrize("num_blocks", [3, 4, 5, 7])
def test_costly_draws_end_in_a_pool_that_is_too_small_for_all(costly_draws, num_blocks):
    engine, _ = toy_engine(num_blocks)
    engine.submit(request("many", Draws(processors=[[]] * 6)))
    events = drain(engine, max_steps=200)
    assert [tokens_of(events, "many", choice) for choice in range(6)] == [plain_reply()] * 6


def test_a_request_with_costly_draws_gets_fewer_in_each_step(costly_draws):
    engine, runner = toy_engine()
    engine.submit(request("many", Draws(processors=[[]] * 6)))
    engine.submit(request("other"))
    events = drain(engine)
    assert [len(plan) for plan in runner.plans[:7]] == [2, 7, 3, 3, 3, 3, 2]
    assert [tokens_of(events, "many", choice) for choice in range(6)] == [plain_reply()] * 6
