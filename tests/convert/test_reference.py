"""Real checkpoints, unquantised, against the answers recorded from Transformers."""

import json
from pathlib import Path

import numpy as np
import pytest

from despina.convert import SourceSettings, prepare
from tests.conftest import SMOLLM
from tests.support.forward import Forward

REFERENCES = Path(__file__).parents[1] / "data/reference"
TOLERANCE = 0.02


@pytest.mark.parametrize(
    ("model_id", "name"),
    [(SMOLLM, "smollm2-135m-instruct"), ("distilbert/distilgpt2", "distilgpt2")],
)
def test_tokens_and_logprobs_match(model_id, name):
    reference = json.loads((REFERENCES / f"{name}.json").read_text())
    model = Forward(prepare(model_id, SourceSettings(quantization="none")))

    for case in reference["chats"] + reference["completions"]:
        prompt, output = case["prompt_ids"], case["output_ids"]
        rows = model.logprobs(prompt + output[:-1])[len(prompt) - 1 :]
        is_clear = np.array(case["margins"]) >= TOLERANCE
        assert (rows.argmax(axis=1) == output)[is_clear].all()
        assert rows[range(len(output)), output] == pytest.approx(case["logprobs"], abs=TOLERANCE)

    ids = reference["scored"]["ids"]
    scores = model.logprobs(ids[:-1])[range(len(ids) - 1), ids[1:]]
    assert scores == pytest.approx(reference["scored"]["logprobs"][-len(scores) :], abs=TOLERANCE)
