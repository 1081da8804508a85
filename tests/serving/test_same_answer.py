"""The promise: a greedy or seeded request gives the same bits under any load.

Two servers run the same quantised real model. One is roomy and takes a request at a time. The
other has a pool so small that a crowd is preempted, and a budget that cuts every prompt up.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conftest import SMOLLM
from tests.support.direct import Direct
from tests.support.server import Server

BLOCK_BYTES = 30 * 2 * 3 * 64 * 16 * 2
STORY = "The harbour master kept two ledgers, one for ships and one for the weather. "
REQUESTS = [
    (STORY * 2 + "The harbour", {}),
    (STORY * 2 + "One night", {"temperature": 1, "seed": 1, "top_p": 0.9}),
    (STORY + "In spring", {"temperature": 0.7, "seed": 2, "n": 2, "presence_penalty": 0.5}),
    ("1, 2, 3, 1, 2, 3, 1, 2, 3,", {"temperature": 0.3, "seed": 3}),
    ("def reverse(text):", {"prompt_logprobs": 1}),
    ([{"role": "user", "content": "Name three rivers."}], {}),
]


def ask(decoder, request, **more):
    prompt, options = request
    return decoder.generate(prompt, max_tokens=30, ignore_eos=True, logprobs=2, **options, **more)


def answers(replies):
    """Logprobs are compared as JSON text, which keeps every bit."""
    return [(each["choices"], each["logprobs"], each.get("prompt_logprobs")) for each in replies]


def total(replies, statistic):
    return sum(reply["statistics"][statistic] for reply in replies)


@pytest.fixture(scope="module")
def alone():
    with Server(
        SMOLLM, "--headless", "--no-enable-prefix-caching", "--spec-method", "none"
    ) as server:
        replies = [ask(Direct(server, SMOLLM), request) for request in REQUESTS]
    assert total(replies, "cached_tokens") == total(replies, "drafts_offered") == 0
    return answers(replies)


@pytest.fixture(scope="module")
def cramped():
    flags = ("--kv-cache-memory-bytes", 12 * BLOCK_BYTES, "--max-num-batched-tokens", 13)
    with Server(SMOLLM, "--headless", "--threads", 1, "--spec-tokens", 4, *flags) as server:
        yield Direct(server, SMOLLM)


def test_in_chunks_from_the_cache_and_with_drafts(alone, cramped):
    replies = [ask(cramped, request) for request in REQUESTS]
    assert answers(replies) == alone
    assert total(replies, "cached_tokens") > 0
    assert total(replies, "drafts_offered") > total(replies, "drafts_accepted") > 0


def test_in_a_crowd_and_after_preemption(alone, cramped):
    with ThreadPoolExecutor(len(REQUESTS)) as crowd:
        replies = list(crowd.map(lambda request: ask(cramped, request), REQUESTS))
    assert answers(replies) == alone
    assert total(replies, "preemptions") > 0
