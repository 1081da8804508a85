from types import SimpleNamespace

import pytest

from despina.speech.timestamps import cut

FORM = SimpleNamespace(no_timestamps=99)
WORD = 7


def at(seconds):
    return 100 + 50 * seconds


@pytest.mark.parametrize(
    ("token_ids", "times", "num_heard"),
    [
        ([], [], 2500),
        ([WORD, WORD], [(0, 2500)], 2500),
        ([at(1), WORD], [(100, 2500)], 2500),
        ([at(1), WORD, at(4)], [(100, 400)], 2500),
        ([at(0), WORD, at(4), at(5), WORD, at(9)], [(0, 400), (500, 900)], 2500),
        ([at(0), WORD, at(4), at(5), WORD], [(0, 400)], 400),
        ([at(0), WORD, at(4), at(4)], [(0, 400)], 400),
        ([at(0), WORD, at(29), at(29)], [(0, 2500)], 2500),
        ([at(0), at(0), WORD], [(0, 2500)], 2500),  # The next window must begin later than this.
    ],
)
def test_a_window_is_cut_at_its_timestamps(token_ids, times, num_heard):
    pieces, heard = cut(token_ids, FORM, num_frames=2500)
    assert ([(piece.start, piece.end) for piece in pieces], heard) == (times, num_heard)
