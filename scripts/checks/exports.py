"""Serves real ONNX exports through Triton, and checks their answers and their speed.

scripts/references/make_exports.sh real DIR
python -m scripts.checks.exports answers DIR
python -m scripts.checks.exports speed DIR
"""

import argparse
import json
import math
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import urlopen

import numpy as np

from despina.protocol.tensors import triton_name
from tests.support.exports import genai_logits
from tests.support.server import Server, run_despina

REFERENCES = Path(__file__).parents[2] / "tests/data/reference"
GENAI_BUILD = "smollm2-genai-int4"
REFERENCE_FILES = {
    "distilgpt2-with-past": "distilgpt2.json",
    "smollm2-with-past": "smollm2-135m-instruct.json",
    "smollm2-no-cache": "smollm2-135m-instruct.json",
    GENAI_BUILD: "smollm2-135m-instruct.json",
}
RUNNERS = ("paged", "stock", "bls")

TOLERANCE = 0.02
#: This build rounds activations to 8 bits, so any other order of sums moves its logprobs. Ours
#: must be about as near the unrounded ones as plain ONNX Runtime's are.
MAX_NOISE_RATIO = 1.25
#: Without a cache, each token of the reply repeats the whole of a long prompt.
LONG_PROMPT, REPLY_TO_LONG_PROMPT = 1000, 3
PATIENCE = 1800
MIN_SPEEDUP = 1.5


def cases_of(reference):
    recorded = json.loads((REFERENCES / reference).read_text())
    return recorded["chats"] + recorded["completions"]


def greedy_replies(export, runner, cases):
    """Each case's tokens and logprobs, with all of the requests in flight at once."""

    def reply(case):
        length = len(case["output_ids"])
        if "no-cache" in export.name and len(case["prompt_ids"]) > LONG_PROMPT:
            length = REPLY_TO_LONG_PROMPT
        options = {"temperature": 0, "max_tokens": length, "ignore_eos": True}
        options |= {"return_token_ids": True, "return_softmax_probs": True}
        body = {"input_ids": case["prompt_ids"], "parameters": options}
        url = f"{server.triton_http_url}/v2/models/{triton_name(export.name)}/generate"
        with urlopen(url, json.dumps(body).encode(), timeout=PATIENCE) as response:
            answer = json.load(response)
        return answer["output_ids"], np.log(answer["softmax_probs"])

    flags = ("--headless", "--runner", runner, "--generation-config", "vllm", "--threads", 1)
    # Without a cache, one step with all of these prompts is slow on a busy machine.
    flags += ("--stall-timeout", PATIENCE)
    with Server(export, *flags, all_ports=True) as server, ThreadPoolExecutor(len(cases)) as pool:
        return list(pool.map(reply, cases))


def matches_reference(export, runner, cases):
    """Tokens may part from the reference's only at a near tie."""
    errors = []
    for case, (token_ids, logprobs) in zip(
        cases, greedy_replies(export, runner, cases), strict=True
    ):
        for i, token_id in enumerate(token_ids):
            if token_id != case["output_ids"][i]:
                errors.append(0 if case["margins"][i] < TOLERANCE else math.inf)
                break
            errors.append(abs(logprobs[i] - case["logprobs"][i]))
    print(f"{export.name} on {runner}: {len(errors)} tokens, logprobs within {max(errors):.5f}")
    return max(errors) <= TOLERANCE


def matches_plain_onnx_runtime(export, runner, cases):
    """Scores the replies with the original file: as it is, and with float32 activations."""
    replies = greedy_replies(export, runner, cases)
    ours = np.concatenate([logprobs for _, logprobs in replies])
    plain, is_first = score(export, cases, replies, float_activations=False)
    exact, _ = score(export, cases, replies, float_activations=True)
    our_noise, its_noise = np.abs(ours - exact).mean(), np.abs(plain - exact).mean()
    print(
        f"{export.name} on {runner}: {is_first.sum()} of {len(ours)} tokens are plain ONNX "
        f"Runtime's first choice. Logprobs are on average {np.abs(ours - plain).mean():.4f} from "
        f"its, and {our_noise:.4f} from the exact ones, where it is {its_noise:.4f} from them."
    )
    return our_noise <= MAX_NOISE_RATIO * its_noise


def score(export, cases, replies, float_activations):
    """Each reply token's logprob, and whether it was the likeliest."""
    logprobs, is_first = [], []
    for case, (token_ids, _) in zip(cases, replies, strict=True):
        sequence = case["prompt_ids"] + token_ids[:-1]
        logits = genai_logits(export, sequence, float_activations)[-len(token_ids) :]
        chosen = logits[range(len(token_ids)), token_ids]
        logprobs += list(chosen - np.logaddexp.reduce(logits, axis=1))
        is_first += list(chosen == logits.max(axis=1))
    return np.array(logprobs), np.array(is_first)


def check_answers(exports):
    """`exports` may also be one export's own folder."""
    chosen = [exports / name for name in REFERENCE_FILES if (exports / name).is_dir()] or [exports]
    results = []
    for export in chosen:
        cases = cases_of(REFERENCE_FILES[export.name])
        if export.name == GENAI_BUILD:
            results += [matches_plain_onnx_runtime(export, r, cases) for r in RUNNERS]
        else:
            results += [matches_reference(export, runner, cases) for runner in RUNNERS]
    return all(results)


def check_speed(exports):
    """16 streams through the gateway. The runners take turns, so that both meet the same noise."""
    export, rates = exports / GENAI_BUILD, {"paged": [], "stock": []}
    with Server(export) as paged, Server(export, "--runner", "stock") as stock:
        for runner, server in [("paged", paged), ("stock", stock)] * 3:
            result = run_despina(
                "bench", "--url", server.url, "--streams", 16, "--json", check=True
            )
            report = json.loads(result.stdout)
            rates[runner].append(report["output_tokens_per_second"])
            print(
                f"{runner}: {rates[runner][-1]:.0f} tokens a second, and "
                f"{report['decode_tokens_per_second']:.0f} while all streams decode"
            )
    speedup = statistics.median(rates["paged"]) / statistics.median(rates["stock"])
    print(f"By the medians, the rewritten graph is {speedup:.2f} times as fast.")
    return speedup >= MIN_SPEEDUP


if __name__ == "__main__":
    checks = {"answers": check_answers, "speed": check_speed}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("check", choices=checks)
    parser.add_argument("exports", type=Path, help="The folder that make_exports.sh filled.")
    arguments = parser.parse_args()
    sys.exit(0 if checks[arguments.check](arguments.exports) else "The check failed.")
