"""Which worker does which item. The workers take turns on one thread, so no timing is involved."""

import ctypes
import os
import platform
from ctypes import CFUNCTYPE, c_int64, c_void_p
from functools import partial
from pathlib import Path

import pytest

from despina.kernels import compiler, library
from despina.runners.paged.thread_groups import ThreadGroups
from despina.settings import DecoderSettings
from tests.support.topology import take_each_cpu_for_a_core

TASK = CFUNCTYPE(None, c_void_p, c_int64, c_int64)
START = CFUNCTYPE(None, CFUNCTYPE(None, c_void_p, c_int64), c_void_p, c_int64)


@pytest.fixture(scope="module")
def threads_c(tmp_path_factory):
    source, built = compiler.LIBRARY.parent / "src", tmp_path_factory.mktemp("c") / "threads.so"
    sources = [source / "threads.c", Path(__file__).parent / "c/workers.c"]
    compiler.build(built, sources, [*compiler.find_compiler(), f"-I{source}"], platform.machine())
    return ctypes.CDLL(str(built))


def run(threads_c, threads, rounds, panels, schedule, on_item=lambda work, worker: None):
    """`schedule` starts workers with `work(number)`. Returns the (worker, item) pairs in order."""
    done, works = [], []

    @START
    def start(worker, shared, _):
        works.append(partial(worker, shared))
        schedule(works[0])

    @TASK
    def task(_, item, worker):
        done.append((worker, item))
        on_item(works[0], worker)

    c_void_p.in_dll(threads_c, "start_workers").value = ctypes.cast(start, c_void_p).value
    threads_c.run(c_int64(threads), task, c_int64(rounds), c_int64(panels))
    return done


def test_a_slow_worker_holds_up_only_the_item_that_it_has_begun(threads_c):
    def stall(work, worker):
        if worker == 3:
            work(0)

    done = run(threads_c, 4, 1, 100, lambda work: work(3), stall)

    assert [item for worker, item in done if worker == 3] == [75]
    assert sorted(item for _, item in done) == list(range(100))


@pytest.mark.parametrize("threads", [2, 5, 64])
@pytest.mark.parametrize(("group", "own_panels"), [(0, [0, 1, 2]), (1, [3, 4, 5, 6])])
def test_a_group_does_its_own_panels_first(threads_c, monkeypatch, threads, group, own_panels):
    monkeypatch.setattr(library, "load", lambda: threads_c)
    take_each_cpu_for_a_core(monkeypatch)
    workers = ThreadGroups(DecoderSettings(tensor_parallel_size=2, threads=threads))
    with workers.running():
        os.sched_setaffinity(0, workers.cpus[group])
        items = [item for _, item in run(threads_c, threads, 3, 7, lambda work: work(1))]

    own = [7 * band + panel for band in range(3) for panel in own_panels]
    assert items[: len(own)] == own
    assert sorted(items) == list(range(21))
