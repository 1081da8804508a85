"""Unquantised, over gRPC, the decoder says what Transformers says."""

import json

import numpy as np
import pytest

from tests.support.direct import Direct, chosen_logprobs
from tests.support.reference import GREEDY, RECORDINGS, TOLERANCE, assert_generated_as_recorded

OPTIONS = json.loads((RECORDINGS / "generation-options.json").read_text())


@pytest.fixture(scope="module")
def smollm(smollm_server):
    return Direct(smollm_server, GREEDY["model"])


@pytest.mark.parametrize("case", GREEDY["chats"] + GREEDY["completions"])
def test_greedy_replies(smollm, case):
    reply = smollm.generate(case.get("messages") or case["prompt"], max_tokens=32, logprobs=0)
    assert reply["prompt_token_ids"].tolist() == case["prompt_ids"]
    assert_generated_as_recorded(
        case, reply["text"], reply["ids"], chosen_logprobs(reply["logprobs"][0])
    )


@pytest.mark.parametrize("case", GREEDY["chats"] + GREEDY["completions"])
def test_every_recorded_token_gets_its_recorded_logprob(smollm, case):
    reply = smollm.generate(
        case["prompt_ids"] + case["output_ids"], max_tokens=0, prompt_logprobs=0
    )
    logprobs = chosen_logprobs(reply["prompt_logprobs"][0])[len(case["prompt_ids"]) :]
    assert logprobs == pytest.approx(case["logprobs"], abs=TOLERANCE)


def test_a_scored_text(smollm):
    scored = GREEDY["scored"]
    reply = smollm.generate(scored["text"], max_tokens=0, prompt_logprobs=0)
    first, *rest = chosen_logprobs(reply["prompt_logprobs"][0])
    assert first is None
    assert rest == pytest.approx(scored["logprobs"][-len(rest) :], abs=TOLERANCE)


@pytest.mark.parametrize("case", OPTIONS["cases"], ids=lambda case: str(case["options"]))
def test_beams_and_other_options(smollm, case):
    assert smollm.generate(case["prompt"], **case["options"])["choices"] == case["output_ids"]


def test_logits_and_hidden_states(smollm):
    step = OPTIONS["first_step"]
    reply = smollm.generate(
        step["prompt"], max_tokens=2, return_logits=True, return_hidden_states=True
    )
    assert (reply["logits"].shape, reply["hidden_states"].shape) == ((2, 49152), (2, 576))
    np.testing.assert_allclose(reply["logits"][0, :32], step["logits"], atol=TOLERANCE)
    np.testing.assert_allclose(reply["hidden_states"][0, :32], step["hidden_state"], atol=TOLERANCE)
