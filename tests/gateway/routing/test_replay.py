from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from despina.errors import RequestError
from despina.protocol.events import Accepted, Delta, Done, Statistics, ToolCallDelta
from despina_gateway.routing.replay import Replay

ACCEPTED = Accepted(type="accepted", id="a", prompt_tokens=3, seed=7)
DONE = Done(type="done", id="a", statistics=Statistics(prompt_tokens=3))
REPLY = "one reply"


def delta(text, **fields):
    fields = {"token_ids": list(text.encode()), "text": text, **fields}
    return Delta(type="delta", id="a", **fields)


def run(cuts):
    """Two choices that say `REPLY`, in pieces."""
    bounds = [0, *sorted(cuts), len(REPLY)]
    pieces = [REPLY[start:end] for start, end in pairwise(bounds)]
    deltas = [delta(piece, choice=choice) for piece in pieces for choice in (0, 1)]
    endings = [delta("", choice=choice, finish_reason="stop") for choice in (0, 1)]
    return [ACCEPTED, *deltas, *endings, DONE]


def passed_on(*events, is_incremental=True):
    replay = Replay(is_incremental)
    return list(filter(None, map(replay.news, events)))


CUTS = st.sets(st.integers(1, len(REPLY) - 1))


@given(st.lists(st.tuples(CUTS, st.integers(0, 24)), max_size=3), CUTS)
def test_however_runs_are_cut_and_wherever_they_break_the_client_gets_one_reply(broken, last):
    lost = [event for cuts, length in broken for event in run(cuts)[:-1][:length]]

    first, *deltas, final = passed_on(*lost, *run(last))

    assert (first, final) == (ACCEPTED, DONE)
    for choice in (0, 1):
        own = [each for each in deltas if each.choice == choice]
        assert "".join(each.text for each in own) == REPLY
        assert [token for each in own for token in each.token_ids] == list(REPLY.encode())
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + ["stop"]


@pytest.mark.parametrize(
    "again",
    [
        [ACCEPTED, delta("oNe more")],
        [ACCEPTED, delta("one more", token_ids=[1] * 8)],
        [ACCEPTED, delta("on", finish_reason="stop")],
        [ACCEPTED, DONE],
        [ACCEPTED.model_copy(update={"prompt_tokens": 4})],
    ],
    ids=["text", "tokens", "shorter", "nothing", "prompt"],
)
def test_a_replay_that_differs_is_an_error(again):
    with pytest.raises(RequestError, match="different answer"):
        passed_on(ACCEPTED, delta("one"), *again)


def test_a_tool_call_goes_on_where_it_broke():
    opening = ToolCallDelta(index=0, id="call_1", name="clock")
    first, second = (
        delta("", token_ids=[token], tool_calls=[piece])
        for token, piece in enumerate([opening, ToolCallDelta(index=0, arguments="{}")])
    )
    both = delta("", token_ids=[0, 1], tool_calls=first.tool_calls + second.tool_calls)

    _, *deltas = passed_on(ACCEPTED, first, ACCEPTED, both)

    assert [each.tool_calls for each in deltas] == [first.tool_calls, second.tool_calls]


def test_a_choice_that_has_ended_cannot_go_on():
    with pytest.raises(RequestError, match="different answer"):
        passed_on(ACCEPTED, delta("one", finish_reason="stop"), ACCEPTED, delta("one more"))


def test_text_that_is_sent_whole_each_time_stays_whole():
    events = [ACCEPTED, delta("a"), ACCEPTED, delta("a"), delta("ab", token_ids=[98])]

    assert [each.text for each in passed_on(*events, is_incremental=False)[1:]] == ["a", "ab"]
