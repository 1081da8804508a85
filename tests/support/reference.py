"""What Transformers generated with SmolLM2-135M-Instruct."""

import json
from pathlib import Path

import pytest

RECORDINGS = Path(__file__).parents[1] / "data/reference"
GREEDY = json.loads((RECORDINGS / "smollm2-135m-instruct.json").read_text(encoding="utf-8"))
TOLERANCE = 0.02


def assert_generated_as_recorded(case, text, token_ids, logprobs):
    """A reply may part from the recorded one only where Transformers itself chose narrowly."""
    pairs = enumerate(zip(token_ids, case["output_ids"], strict=False))
    parting = next((at for at, (ours, theirs) in pairs if ours != theirs), None)
    assert logprobs[:parting] == pytest.approx(case["logprobs"][:parting], abs=TOLERANCE)
    if parting is None:
        assert (token_ids, text) == (case["output_ids"], case["text"])
    else:
        assert case["margins"][parting] < TOLERANCE
