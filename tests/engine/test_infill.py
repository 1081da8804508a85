import numpy as np
import pytest

from despina.engine.infill import end_when_unsure
from despina.engine.sampler import Sampler

TOKENS = [b"", b"ret", b"return", b"a", b"b", b"c", b"d", b"e"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([0, 0, 0, 0.5, 0.4, 0.1, 0, 0], {3: 5 / 9, 4: 4 / 9}),
        ([0, 0, 0, 0.75, 0.25, 0, 0, 0], {3: 1}),
        ([0, 0.15, 0.17, 0.14, 0.14, 0.14, 0.13, 0.13], {2: 1}),
        ([0.2, 0, 0, 0.8, 0, 0, 0, 0], {0: 1}),
        ([0.01, 0, 0.165, 0.165, 0.165, 0.165, 0.165, 0.165], {0: 1}),
        ([0, 0, *[1 / 6] * 6], dict.fromkeys(range(2, 8), 1 / 6)),
    ],
    ids=["two likely", "one far ahead", "prefixes", "likely end", "unsure", "the end is banned"],
)
def test_only_likely_tokens_or_the_end_are_left(before, after):
    sampler = Sampler(temperature=1)
    with np.errstate(divide="ignore"):
        logits = np.log(np.array(before, np.float32))
    end_when_unsure(sampler, [0], TOKENS.__getitem__)(logits, [])
    shares = sampler.candidates(logits, []).probabilities(len(TOKENS))
    assert {at: share for at, share in enumerate(shares) if share} == pytest.approx(after)
