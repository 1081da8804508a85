"""The encoder is a stand-in that waits before each run. A row's vector is its first id."""

import queue

import numpy as np
import pytest

from despina.embedding.batcher import Batcher, RunResult
from despina.embedding.runner import TokenizedInput
from despina.errors import invalid
from tests.support.server import PATIENCE

BAD = -1


class Rig:
    def __init__(self):
        self._runs, self._passes, self._outcomes = (queue.SimpleQueue() for _ in range(3))
        self.batcher = Batcher(self._encode, 8, self._outcomes.put)
        self.add("first", 0)
        self._runs.get(timeout=PATIENCE)

    def add(self, job, *first_ids, length=2):
        self.batcher.add(job, [TokenizedInput([each] * length) for each in first_ids])

    def finish_run(self):
        self._passes.put(None)
        outcomes = self._outcomes.get(timeout=PATIENCE).items()
        # Without the time at which the run began.
        return {job: each[:3] if isinstance(each, RunResult) else each for job, each in outcomes}

    def next_run(self):
        return self._runs.get(timeout=PATIENCE)

    def _encode(self, rows):
        self._runs.put(ids := [row.ids[0] for row in rows])
        self._passes.get(timeout=PATIENCE)
        return [invalid("bad") if each == BAD else np.float32([each]) for each in ids]


@pytest.fixture
def rig():
    """Its first run is under way."""
    yield (rig := Rig())
    rig.batcher.close()


def test_jobs_that_arrive_during_a_run_share_the_next_and_a_long_one_takes_turns(rig):
    rig.add("long", *range(10, 16))
    rig.add("short", 20)
    rig.finish_run()
    assert rig.next_run() == [10, 11, 12, 20]
    outcomes = rig.finish_run()
    assert outcomes["short"] == ({0: [20]}, 2, True)
    assert outcomes["long"] == ({0: [10], 1: [11], 2: [12]}, 6, False)
    assert rig.finish_run() == {"long": ({3: [13], 4: [14], 5: [15]}, 6, True)}


def test_a_row_beyond_the_budget_runs_alone_and_is_not_passed_over(rig):
    rig.add("small", 10, 11)
    rig.add("huge", 20, length=50)
    assert [(rig.finish_run(), rig.next_run())[1] for _ in range(3)] == [[10], [20], [11]]
    rig.finish_run()


def test_a_job_that_fails_or_is_dropped_costs_no_more_runs_and_harms_no_other(rig):
    rig.add("bad", BAD, *range(10, 30))
    rig.add("gone", *range(30, 50))
    rig.add("good", *range(50, 54))
    rig.batcher.drop("gone")
    rig.finish_run()
    assert rig.next_run() == [BAD, 10, 50, 51]
    assert rig.finish_run()["bad"].message == "bad"
    assert rig.finish_run() == {"good": ({2: [52], 3: [53]}, 4, True)}
