"""The supervisor's way to a model's status."""

import itertools
import threading
from contextlib import closing

import pytest

from despina.protocol.replies import Histogram, RequestTotals, Status, Totals, combined
from despina.protocol.status_line import ADDRESS_VARIABLE, StatusLine, Switchboard


def status(**fields):
    idle = {"healthy": True, "num_running": 0, "num_waiting": 0, "totals": Totals()}
    return Status(kind="status", **idle | fields)


@pytest.fixture
def board(monkeypatch, tmp_path):
    with closing(Switchboard(tmp_path)) as board:
        monkeypatch.setenv(ADDRESS_VARIABLE, board.address)
        yield board


def test_every_version_counts_until_it_is_unloaded(board):
    old = StatusLine("chat", lambda: status(num_running=2))
    with (
        closing(StatusLine("chat", lambda: status(num_waiting=1, idle_seconds=9))),
        closing(StatusLine("other", lambda: status(healthy=False))),
    ):
        assert combined(board.statuses("chat", 60)) == status(num_running=2, num_waiting=1)
        old.close()
        assert board.statuses("chat", 60) == [status(num_waiting=1, idle_seconds=9)]
    assert board.statuses("chat", 60) == []


def test_a_late_answer_is_not_taken_for_the_next(board):
    released, counts = threading.Event(), itertools.count(1)
    with closing(StatusLine("chat", lambda: released.wait() and status(num_running=next(counts)))):
        with pytest.raises(TimeoutError):
            board.statuses("chat", 0.01)
        released.set()
        assert board.statuses("chat", 60) == [status(num_running=2)]
        released.clear()
        [silent] = board.reports(0.01)
        released.set()
        assert (silent.is_loaded, silent.status) == (False, status(num_running=2))


def test_a_version_keeps_its_counts_when_it_is_unloaded_and_loaded_again(board):
    def counted(times, failed, **fields):
        histograms = {"queue": Histogram(counts=[times, 0], sum=times / 2)}
        requests = RequestTotals(failed=failed, histograms=histograms)
        return status(totals=Totals(steps=times), requests=requests, **fields)

    # Nobody asks it while it lives.
    StatusLine("chat", lambda: counted(1, {"timeout": 1}, num_blocks=5)).close()
    [gone] = board.reports(60)
    assert (gone.name, gone.is_loaded, gone.status) == ("chat", False, counted(1, {"timeout": 1}))

    with (
        closing(StatusLine("chat", lambda: counted(2, {"queue_full": 1}, num_blocks=7))),
        closing(StatusLine("chat", lambda: counted(4, {}, version="2"))),
    ):
        assert [(report.is_loaded, report.status) for report in board.reports(60)] == [
            (True, counted(3, {"timeout": 1, "queue_full": 1}, num_blocks=7)),
            (True, counted(4, {}, version="2")),
        ]
