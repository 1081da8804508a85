import pytest

from despina.engine.loops import LoopWatch

DRAFT = list(range(1, 701))


def length_of(reply):
    watch = LoopWatch()
    ends = (end for end in range(1, len(reply)) if watch.sees_loop(reply[:end]))
    return next(ends, len(reply))


@pytest.mark.parametrize("period", [1, 100, 700])
def test_a_verse_that_comes_round_and_round_is_ended(period):
    assert length_of([9000, *DRAFT[:period] * (3000 // period)]) == 1 + 512 + 2 * period


@pytest.mark.parametrize(
    "reply",
    [
        pytest.param(DRAFT * 2, id="a text written twice"),
        pytest.param([*DRAFT, 801, *DRAFT, 802, *DRAFT, 803], id="code drafted twice, then given"),
        pytest.param([t for n in range(40) for t in (*DRAFT[:60], 900 + n)], id="like records"),
        pytest.param([1, *[0] * 500], id="a number with many zeros"),
    ],
)
def test_a_right_answer_that_repeats_much_is_left_alone(reply):
    assert length_of(reply) == len(reply)
