"""Draft lengths, on a made-up clock. A step takes 50 ms, and more for each further row."""

import random
from dataclasses import dataclass
from hashlib import blake2b
from types import SimpleNamespace

import numpy as np
import pytest

from despina.engine.drafters import CopyingDrafter
from despina.engine.draws import Draws
from despina.engine.request import Guess, Request
from despina.protocol.step import StepResult
from tests.support.toy_runner import VOCAB_SIZE, drain, tokens_of, toy_engine

STEP = 0.05


class Machine:
    def __init__(self, monkeypatch):
        self.now = 0.0
        monkeypatch.setattr("despina.engine.pacing.monotonic", lambda: self.now)
        monkeypatch.setattr(
            "despina.engine.engine.time",
            SimpleNamespace(monotonic=lambda: self.now, thread_time=lambda: 0.0),
        )

    def time(self, new_drafter, row, crowd=1, length=400, rounds=1, noise=0, fixed=None, free=0):
        """The replies' seconds. Each row past the `free` ones adds `row` times a step."""
        engine, runner = toy_engine(1000, 64, seqs=crowd, budget=None, draft_tokens=fixed)
        rng = random.Random(1)

        def run(plan):
            num_rows = sum(len(span.token_ids) for span in plan.spans)
            seconds = STEP * (1 + row * max(0, num_rows - 1 - free))
            seconds *= 1 + rng.uniform(-noise, noise)
            has_stalled = noise and (self.now - began_at) % 2 + seconds > 2
            self.now += seconds + 3 * STEP * has_stalled
            ends = [(span.start + len(span.token_ids), span.num_outputs) for span in plan.spans]
            tokens = [truth(at + 1) for end, count in ends for at in range(end - count, end)]
            return StepResult(np.eye(VOCAB_SIZE, dtype=np.float32)[tokens])

        runner.run, began_at = run, self.now
        for _ in range(rounds):
            for each in range(crowd):
                drafters = [new_drafter()] if new_drafter else []
                engine.submit(Request(str(each), [0], length, Draws(), drafters=drafters))
            assert tokens_of(drain(engine), "0") == [truth(1 + at) for at in range(length)]
        return self.now - began_at


def truth(position):
    return position % 7


def chance(*key):
    return blake2b(repr(key).encode()).digest()[0] / 256


@dataclass(eq=False)
class Guesser(CopyingDrafter):
    machine: Machine
    #: By position.
    acceptance: object
    #: Of a guess, as a share of the step.
    cost: float = 0.0
    knows_its_chances: bool = False
    prompt_seconds: float = 0.0
    reading: object = None

    def guess(self, sequence):
        if self.reading is not sequence:
            self.reading = sequence
            self.machine.now += self.prompt_seconds
        for at in range(len(sequence.token_ids), 10**6):
            self.machine.now += STEP * self.cost
            acceptance = self.acceptance(at)
            is_right = chance(sequence.scheduling_key, at) < acceptance
            yield Guess(
                truth(at) if is_right else 9, acceptance if self.knows_its_chances else None
            )


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


@pytest.mark.parametrize("noise", [0, 0.05])
@pytest.mark.parametrize(
    ("acceptance", "row", "cost"),
    [(0.65, 0.03, 0.1), (0.65, 0.3, 0.1), (0.97, 0.03, 0), (0.9, 0.15, 0.05), (0.3, 0.05, 0)],
)
def test_it_comes_close_to_the_best_fixed_length(machine, acceptance, row, cost, noise):
    def timed(fixed):
        drafter = Guesser(machine, lambda _: acceptance, cost)
        return machine.time(lambda: drafter, row, length=800, noise=noise, fixed=fixed)

    assert timed(None) < 1.07 * min(map(timed, (1, 2, 4, 8, 16)))


@pytest.mark.parametrize("noise", [0, 0.05])
@pytest.mark.parametrize(
    ("acceptance", "row", "cost", "crowd"),
    [
        *((0, 0.03, 0, 1), (0, 0.03, 0.1, 1), (0.1, 0.3, 0.1, 1), (1, 0.1, 1, 1), (0.5, 1, 0, 1)),
        *((0, 0.1, 0, 16), (0.4, 0.1, 0, 16), (0.6, 0.1, 0.1, 16)),
    ],
)
def test_drafts_that_cannot_pay_cost_under_3_percent(machine, acceptance, row, cost, crowd, noise):
    def new_drafter():
        return Guesser(machine, lambda _: acceptance, cost)

    load = {"row": row, "crowd": crowd, "noise": noise}
    assert machine.time(new_drafter, **load) < 1.03 * machine.time(None, **load)


def test_a_draft_model_is_not_tried_afresh_for_each_short_request(machine):
    drafter, load = Guesser(machine, lambda _: 0, 0.1), {"row": 0.05, "length": 10, "rounds": 50}
    assert machine.time(lambda: drafter, **load) < 1.03 * machine.time(None, **load)


def test_prompts_that_a_draft_model_reads_in_vain_cost_under_3_percent_in_the_end(
    machine, monkeypatch
):
    monkeypatch.setattr("despina.engine.pacing._RESERVE_SECONDS", 0.3)
    drafter = Guesser(machine, lambda _: 0.7, 0.1, prompt_seconds=0.5)
    load = {"row": 0.05, "length": 10, "rounds": 200}
    assert machine.time(lambda: drafter, **load) < 1.03 * machine.time(None, **load)


def test_drafts_stay_long_where_only_the_first_rows_are_free(machine):
    drafter = Guesser(machine, lambda at: at % 50 > 0)
    seconds = [machine.time(lambda: drafter, 0.25, free=3, fixed=each) for each in (None, 3)]
    assert seconds[0] < 1.1 * seconds[1]


def test_drafts_resume_when_the_text_becomes_predictable(machine):
    drafter = Guesser(machine, lambda at: at > 200, 0.1)
    assert machine.time(lambda: drafter, 0.03, length=1000) < STEP * (200 + 800 / 3)


def test_a_drafter_that_knows_its_chances_stops_sooner(machine):
    def timed(knows):
        drafter = Guesser(machine, lambda at: 0.95 if chance(at) < 0.6 else 0.15, 0.1, knows)
        return machine.time(lambda: drafter, 0.05, length=800)

    assert timed(knows=True) < 0.92 * timed(knows=False)


def test_a_length_that_was_asked_for_holds_whatever_it_costs(machine):
    def timed(fixed):
        return machine.time(lambda: Guesser(machine, lambda _: 0), 1, crowd=5, fixed=fixed)

    assert timed(16) == pytest.approx(17 * 5 * 400 * STEP, rel=0.03)
