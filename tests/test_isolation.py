import os
import signal
import threading

import psutil
import pytest

from despina.errors import ErrorCode, RequestError, invalid
from despina.isolation import OverLimit, ProcessLimits, isolated, while_wanted

LIMITS = ProcessLimits(cpu_seconds=30, memory_bytes=2**31)


def pid_and_then(ending):
    yield os.getpid()
    if ending == "refuse":
        raise invalid("No.", "field")
    if ending == "crash":
        signal.raise_signal(signal.SIGSEGV)
    if ending == "allocate":
        bytearray(2**32)
    if ending == "hang":
        threading.Event().wait()
    while ending == "spin":
        pass


@pytest.fixture(autouse=True)
def workers_find_this_module(monkeypatch, pytestconfig):
    monkeypatch.setattr("despina.isolation._Worker._idle", {})
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))


def test_a_process_serves_again_after_a_refusal_or_too_much_memory():
    [pid] = isolated(LIMITS, pid_and_then, "end")
    with pytest.raises(RequestError, match="No") as refusal:
        list(isolated(LIMITS, pid_and_then, "refuse"))
    with pytest.raises(RuntimeError, match="MemoryError"):
        list(isolated(LIMITS, pid_and_then, "allocate"))
    assert refusal.value.param == "field"
    assert list(isolated(LIMITS, pid_and_then, "end")) == [pid] != [os.getpid()]


@pytest.mark.parametrize("ending", ["crash", "spin"])
def test_a_crash_or_a_limit_ends_only_the_task(ending):
    with pytest.raises(OverLimit):
        list(isolated(LIMITS._replace(cpu_seconds=1), pid_and_then, ending))


def test_a_task_that_nobody_wants_any_more_is_killed():
    pids = []
    with while_wanted(lambda: not pids), pytest.raises(RequestError) as refusal:
        for pid in isolated(LIMITS, pid_and_then, "hang"):
            pids.append(pid)
    assert refusal.value.code is ErrorCode.CANCELLED
    assert not psutil.pid_exists(pids[0])
