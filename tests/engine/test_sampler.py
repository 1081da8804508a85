import numpy as np
import pytest

from despina.engine.sampler import Candidates, Sampler, TopP
from despina.engine.scores import best_ids, score_tokens
from despina.errors import RequestError


def by_sorting(logits, temperature, top_k, top_p, min_p):
    """The textbook way, in float64."""
    probs = np.exp((logits.astype(float) - logits.max()) / temperature)
    probs[probs < min_p] = 0
    order = np.argsort(-probs)
    if top_k:
        probs[order[top_k:]] = 0
    probs /= probs.sum()
    probs[order[np.cumsum(probs[order]) - probs[order] >= top_p]] = 0
    return probs / probs.sum()


@pytest.mark.parametrize("seed", range(60))
def test_the_distribution_is_what_a_full_sort_gives(seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, rng.choice([0.5, 3, 10]), 3000).astype(np.float32)
    temperature, top_k = rng.choice([0.3, 1, 2]), int(rng.choice([0, 0, 2, 50, 5000]))
    top_p, min_p = rng.choice([0.01, 0.5, 0.9, 1]), rng.choice([0, 0, 0.05])
    candidates = Sampler(temperature, top_k, TopP(top_p), min_p).candidates(logits, [])
    expected = by_sorting(logits, temperature, top_k, top_p, min_p)
    np.testing.assert_allclose(candidates.probabilities(3000), expected, rtol=1e-4, atol=1e-9)


def test_draws_follow_the_distribution():
    probs = {3: 0.5, 255: 0.25, 256: 0.15, 999: 0.1}
    logits = np.full(1000, -np.inf, np.float32)
    logits[list(probs)] = np.log(list(probs.values()))
    sampler = Sampler(temperature=1, seed=7)
    candidates = sampler.candidates(logits, [])
    ids, counts = np.unique(
        [sampler.draw(candidates, 0, position) for position in range(4000)], return_counts=True
    )
    assert dict(zip(ids, counts / 4000, strict=True)) == pytest.approx(probs, abs=0.025)


@pytest.mark.parametrize(("uniform", "token_id"), [(0.0, 300), (1 - 2**-53, 600)])
def test_the_ends_of_the_range_never_pick_a_forbidden_token(uniform, token_id):
    weights = np.zeros(1000, np.float32)
    weights[[300, 600]] = 0.1, 0.7
    assert Candidates(weights).pick(uniform) == token_id


@pytest.mark.parametrize(
    "sampler",
    [
        Sampler(0),
        Sampler(1e-30),
        Sampler(5, top_k=1),
        Sampler(5, top_p=TopP(0)),
        Sampler(5, min_p=1),
    ],
)
def test_each_extreme_is_greedy(sampler):
    logits = np.array([1, 3, 2.9, -5], np.float32)
    assert {sampler.draw(sampler.candidates(logits, []), 0, p) for p in range(50)} == {1}


def test_top_p_decays_to_its_floor_and_a_reset_token_restores_it():
    top_p, tokens = TopP(0.8, decay=0.5, minimum=0.15, reset_ids=frozenset({9})), [1, 1, 1, 9, 1]
    assert [top_p.after(tokens[:n]) for n in range(6)] == [0.8, 0.4, 0.2, 0.15, 0.8, 0.4]


def test_a_row_with_nothing_allowed_says_so():
    with pytest.raises(RequestError, match="no token that may be generated"):
        Sampler().candidates(np.full(4, -np.inf, np.float32), [])


def test_scores():
    [score] = score_tokens(np.log(np.array([0.1, 0.6, 0.3], np.float32)) + 50, [0], 2)
    assert (score.rank, [token_id for token_id, _ in score.top]) == (3, [1, 2])
    logprobs = [score.logprob, *(logprob for _, logprob in score.top)]
    assert np.exp(logprobs) == pytest.approx([0.1, 0.6, 0.3], abs=1e-5)


def test_a_tie_goes_to_the_lower_id():
    assert best_ids(np.array([1, 5, 1, 5, 1], np.float32), 3).tolist() == [1, 3, 0]
