"""Holds the real SmolVLM to what Transformers recorded. It is too slow for the test suite.

Run it from the checkout's root:

    .venv/bin/python -m scripts.checks.smolvlm
"""

import json

import numpy as np

from tests.support.pictures import as_base64
from tests.support.seeing import assert_answers_as_recorded, encode
from tests.support.server import Server
from tests.support.vision import SAMPLE, SMOLVLM, SMOLVLM_CASES, recorded

TOLERANCE = 0.005


def main() -> None:
    with Server(SMOLVLM, "--quantization", "none", "--kv-cache-dtype", "float32") as server:
        for name, case in SMOLVLM_CASES.items():
            assert_answers_as_recorded(server, name, case, TOLERANCE)
            print(f"{name}: the same prompt and reply, and logprobs within {TOLERANCE}")
        case = SMOLVLM_CASES["two unsplit"]
        options = json.dumps(case.options)
        picture = as_base64(case.pictures[0])
        embeds, _ = encode(server, SMOLVLM, image=picture, mm_processor_kwargs=options)
    right = recorded()["two unsplit"]["embeds"][:1]
    np.testing.assert_allclose(embeds[SAMPLE], right, atol=TOLERANCE)
    print(f"the vision model: embeddings within {TOLERANCE}")


if __name__ == "__main__":
    main()
