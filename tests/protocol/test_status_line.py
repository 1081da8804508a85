"""The supervisor's way to a model's status."""

import threading
from contextlib import closing

import pytest

from despina.protocol.replies import Status, Totals, combined
from despina.protocol.status_line import ADDRESS_VARIABLE, StatusLine, Switchboard


def status(**fields):
    idle = {"healthy": True, "num_running": 0, "num_waiting": 0, "totals": Totals()}
    return Status(kind="status", **idle | fields)


@pytest.fixture
def board(monkeypatch):
    with closing(Switchboard()) as board:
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
    released, counts = threading.Event(), iter([1, 2])
    with closing(StatusLine("chat", lambda: released.wait() and status(num_running=next(counts)))):
        with pytest.raises(TimeoutError):
            board.statuses("chat", 0.01)
        released.set()
        assert board.statuses("chat", 60) == [status(num_running=2)]
