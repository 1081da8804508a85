import itertools

import numpy as np

from despina.engine.loops import LoopEnder


def length_of(reply):
    """Where it ends, if the model finds the end 20 nats less likely than its next token."""
    process = LoopEnder([0])
    for length in range(len(reply)):
        process(logits := np.array([-20, 0], np.float32), reply[:length])
        if logits[0] > logits[1]:
            return length
    return len(reply)


def test_a_verse_that_comes_round_and_round_is_ended():
    assert 400 < length_of(list(range(1, 101)) * 20) < 500


def test_a_text_written_twice_and_records_of_one_shape_are_left_alone():
    twice = list(range(1, 601)) * 2
    records = list(itertools.chain(*([*range(1, 11), 100 + number] for number in range(200))))
    assert (length_of(twice), length_of(records)) == (len(twice), len(records))
