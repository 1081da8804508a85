from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from despina.engine import processors
from despina.engine.thinking import ThinkingBudget


def processed(process, output_ids, logits=(2, -2, 2, -2, 2, -2)):
    row = np.array(logits, np.float32)
    process(row, output_ids)
    return row.tolist()


def banned(process, output_ids):
    return {index for index, logit in enumerate(processed(process, output_ids)) if logit == -np.inf}


def test_repetition_penalty_counts_the_prompt_and_applies_once():
    assert processed(processors.repetition_penalty(2, [0, 0]), [0, 1, 1]) == [1, -4, 2, -2, 2, -2]


def test_frequency_and_presence():
    assert processed(processors.usage_penalties(0.5, 1), [0, 0, 2]) == [0, -2, 0.5, -2, 2, -2]


@pytest.mark.parametrize(
    ("output_ids", "expected"), [([], {5}), ([1], {5}), ([0, 1], {2, 5}), ([3], {4, 5})]
)
def test_a_phrase_is_banned_at_its_last_token(output_ids, expected):
    assert banned(processors.ban_phrases([[5], [0, 1, 2], [3, 4]]), output_ids) == expected


@pytest.mark.parametrize("seed", range(30))
def test_no_repeat_ngram_bans_exactly_the_repeats(seed):
    rng = np.random.default_rng(seed)
    size, tokens = int(rng.integers(1, 5)), rng.integers(3, size=rng.integers(1, 25)).tolist()
    seen = {tuple(tokens[start : start + size]) for start in range(len(tokens) - size + 1)}
    expected = {each for each in range(6) if tuple([*tokens, each][-size:]) in seen}
    assert banned(processors.no_repeat_ngram(size, tokens[:2]), tokens[2:]) == expected


START, END = [1], [4, 5]


@pytest.mark.parametrize(
    ("starts_thinking", "wishes", "expected"),
    [
        (True, [0] * 7, [0, 0, 0, 4, 5, 0, 0]),
        (False, [0, 1, 0, 0, 0, 0, 0, 0], [0, 1, 0, 0, 0, 4, 5, 0]),
        (False, [0] * 7, [0] * 7),
        (True, [0, 4, 5, 0, 0, 0], [0, 4, 5, 0, 0, 0]),
        (True, [0, 0, 4, 0, 0, 0], [0, 0, 4, 5, 0, 0]),
    ],
)
def test_thinking_ends_at_its_budget(starts_thinking, wishes, expected):
    said = START * starts_thinking

    def is_thinking_after(token_ids):
        said.extend(token_ids)
        return START[0] in said and tuple(END) not in pairwise(said)

    budget, output_ids = ThinkingBudget(3, END, is_thinking_after), []
    for wish in wishes:
        output_ids.append(int(np.argmax(processed(budget, output_ids, np.eye(6)[wish]))))
    assert output_ids == expected


def dry_by_definition(tokens, allowed, breakers):
    """Each token's penalty, with a multiplier of 0.5 and a base of 2."""

    def follows_breaker(end):
        return any(tokens[:end][-len(run) :] == run for run in breakers)

    limit = next((n for n in range(len(tokens)) if follows_breaker(len(tokens) - n)), len(tokens))
    penalties = [0.0] * 6
    for place, token in enumerate(tokens[1:], 1):
        lengths = range(allowed, min(place, limit) + 1)
        for length in (
            n for n in lengths if tokens[place - n : place] == tokens[len(tokens) - n :]
        ):
            if [token] not in breakers:
                penalties[token] = max(penalties[token], 0.5 * 2 ** (length - allowed))
    return penalties


@given(
    tokens=st.lists(st.sampled_from([0, 0, 1, 1, 2, 3]), min_size=1, max_size=20),
    allowed=st.integers(0, 3),
    window=st.integers(1, 24),
    breakers=st.sampled_from([[], [[3]], [[1, 2], [3]]]),
)
def test_dry_penalises_the_token_that_would_extend_a_repeat(tokens, allowed, window, breakers):
    process = processors.Dry(0.5, 2, allowed, window, breakers).after(tokens[:5])
    lost = [-logit for logit in processed(process, tokens[5:], [0] * 6)]
    assert lost == dry_by_definition(tokens[-window:], allowed, breakers)


def test_dry_follows_its_published_formula_and_stays_finite():
    process = processors.Dry(0.5, 2, 2, 1000, []).after([0, 1, 2, 3, 4])
    assert processed(process, [0, 1, 2], [0] * 6) == [0, 0, 0, -1, 0, 0]
    assert np.isfinite(processed(processors.Dry(100, 100, 2, 1000, []).after([0] * 999), [])).all()
