"""`return_choice_probs` and `--logprobs-mode`, against sums made here from raw logits."""

import json

import numpy as np
import pytest

from despina import LLM, RequestError
from tests.support.direct import Direct, Refused
from tests.support.in_process import InProcess

PROMPT = [5, 6, 7]
CHOICES = ["no", "not", "note", "yes", "yet"]
EOS = 2
ASK = {"structured_outputs": {"choice": CHOICES}, "return_choice_probs": True}


@pytest.fixture(scope="module")
def tiny(tiny_server):
    return Direct(tiny_server, "tiny")


def logits_after(tiny, token_ids):
    return tiny.generate(token_ids, max_tokens=1, return_logits=True)["logits"][0].astype(float)


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits)


def test_each_choice_gets_the_product_of_its_shares(tiny, tiny_server):
    paths = {
        choice: [
            *tiny_server.post("/tokenize", prompt=choice, add_special_tokens=False)[1]["tokens"],
            EOS,
        ]
        for choice in CHOICES
    }
    expected = dict.fromkeys(CHOICES, 1.0)
    for choice, path in paths.items():
        for depth, token_id in enumerate(path):
            rivals = list({p[depth] for p in paths.values() if p[:depth] == path[:depth]})
            shares = np.exp(log_softmax(logits_after(tiny, PROMPT + path[:depth])[rivals]))
            expected[choice] *= shares[rivals.index(token_id)]

    sampled = {"temperature": 3, "seed": 1, "n": 2, "stop": ["e"]}
    reply = tiny.generate(PROMPT, **ASK, **sampled)
    found = json.loads(reply["choice_probs"][0])
    assert found == pytest.approx(expected, rel=1e-9) and sum(found.values()) == pytest.approx(1)
    unasked = tiny.generate(PROMPT, structured_outputs={"choice": CHOICES}, **sampled)
    assert reply["choices"] == unasked["choices"]
    assert tiny_server.post("/v1/completions", prompt=PROMPT, **ASK)[1]["choice_probs"] == found
    assert tiny.status().num_used_blocks == 0


def test_the_probabilities_do_not_depend_on_the_schedule(tiny, tiny_model):
    with LLM(tiny_model, threads=1, max_num_seqs=1, max_num_batched_tokens=1) as llm:
        results = llm.generate([PROMPT] * 3, **ASK)
    expected = json.loads(tiny.generate(PROMPT, **ASK)["choice_probs"][0])
    assert [result.choice_probs for result in results] == [expected] * 3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"structured_outputs": None}, "needs structured_outputs.choice"),
        ({"structured_outputs": {"choice": list(map(str, range(1025)))}}, "1 to 1,024"),
        ({"max_tokens": 0}, "max_tokens above 0"),
        ({"in_think_mode": True}, "Turn thinking off"),
        ({"structured_outputs": None, "num_beams": 2}, "num_beams cannot be used"),
    ],
)
def test_probabilities_that_cannot_be_had_are_refused(tiny, options, words):
    with pytest.raises(Refused, match=words):
        tiny.generate(PROMPT, **ASK | options)


@pytest.mark.parametrize("mode", ["raw_logits", "processed_logits", "processed_logprobs"])
def test_logprobs_modes(tiny, tiny_model, mode):
    raw, allowed = logits_after(tiny, PROMPT), [10, 11, 12, 13]
    options = {"max_tokens": 1, "logprobs": 5, "allowed_token_ids": allowed, "top_k": 3}
    with LLM(tiny_model, threads=1, logprobs_mode=mode) as llm:
        for temperature, num_kept in ((0.5, 3), (0, 4)):
            [output] = llm.generate(PROMPT, temperature=temperature, **options)[0].outputs
            found = {token_id: each.logprob for token_id, each in output.logprobs[0].items()}
            if mode == "raw_logits":
                ids = list({*output.token_ids, *np.argsort(-raw)[:5].tolist()})
                values = raw[ids]
            else:
                ids = sorted(allowed, key=lambda each: -raw[each])[:num_kept]
                values = raw[ids] / (temperature or 1)
            values = log_softmax(values) if mode == "processed_logprobs" else values
            assert found == pytest.approx(dict(zip(ids, values, strict=True)), abs=1e-5)


def test_logits_are_not_passed_off_as_probabilities(tiny_model):
    with (
        InProcess(tiny_model, logprobs_mode="raw_logits") as decoder,
        pytest.raises(RequestError, match="--logprobs-mode is raw_logits"),
    ):
        decoder.generate(PROMPT, return_softmax_probs=True)
