"""Serves real models that are too large for the test suite, and holds them to Transformers.

    .venv/bin/python -m scripts.checks.perplexity [MODEL ...]

Each is served with the defaults, so at 8 bits.
"""

import json
import math
import sys
from statistics import fmean

from despina.convert import SourceSettings, prepare
from tests.support.reference import RECORDINGS
from tests.support.server import Server

RECORDED = json.loads((RECORDINGS / "perplexity.json").read_text())
TOLERANCE = 0.015


def check(model: str) -> bool:
    prepare(model, SourceSettings())  # Converting may take longer than a test server waits.
    text, recorded = (RECORDINGS / "prose.txt").read_text("utf-8"), RECORDED[model]
    with Server(model) as server:
        _, scored = server.post("/v1/completions", prompt=text, echo=True, max_tokens=0, logprobs=0)
    logprobs = scored["choices"][0]["logprobs"]["token_logprobs"]
    perplexity = math.exp(-fmean(logprobs[1:]))
    excess = perplexity / recorded["perplexity"] - 1
    print(f"{model}: perplexity {perplexity:.4f} over {len(logprobs)} tokens, {excess:+.2%}")
    return len(logprobs) == recorded["num_tokens"] and abs(excess) <= TOLERANCE


if __name__ == "__main__":
    results = [check(model) for model in sys.argv[1:] or RECORDED]
    sys.exit(not all(results))
