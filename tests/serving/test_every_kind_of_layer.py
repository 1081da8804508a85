"""The same-answer promise and the prefix cache, on real kernels, for each kind of state."""

import pytest

from despina.errors import RequestError, SetupError
from despina.protocol.calls import GenerationRequest
from tests.support.families import write_case
from tests.support.in_process import InProcess, Pending, prompt_of, resident_bytes

MODELS = {
    "experts": "granitemoe",
    "windows and shared KV": "gemma4_text-e",
    "delta net": "qwen3_5_text",
    "Mamba-2 and experts": "granitemoehybrid",
    "convolution and windows": "lfm3",
}
HYBRIDS = pytest.mark.parametrize("kind", ["delta net", "convolution and windows"])
TASKS = {"task_prompts": {"task": "Answer as a lighthouse keeper would. " * 3}}
STEM = prompt_of(0, 150)
REQUESTS = [
    (STEM + prompt_of(1, 20), {}),
    (STEM + prompt_of(2, 45), {"temperature": 1, "seed": 1, "session_id": "s"}),
    (STEM + prompt_of(3, 3), {"temperature": 0.7, "seed": 2, "n": 2}),
    (prompt_of(4, 60), {"num_beams": 2, "n": 2, "max_tokens": 12}),
    (prompt_of(5, 70), {"prompt_logprobs": 1}),
    (prompt_of(6, 9), {"structured_outputs": {"regex": "[a-f]{30}"}, "ignore_eos": False}),
    ("Who goes there?", {"task_id": "task"}),
]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {kind: write_case(folder / name, name) for kind, name in MODELS.items()}


def start(decoder, request, **more):
    prompt, options = request
    return decoder.start(prompt, **{"max_tokens": 40, **options, **more})


def token_ids(answer):
    return [token.token_id for token in answer[0]]


@pytest.mark.parametrize("kind", MODELS)
def test_an_answer_is_the_same_bits_under_any_load(checkpoints, kind, tmp_path):
    with InProcess(checkpoints[kind], spec_method="none", **TASKS) as roomy:
        alone = [start(roomy, each, cache_salt=str(each)).result()[0] for each in REQUESTS]
        kv_cache = roomy.model.engine.kv_cache
    settings = {
        "kv_cache_memory_bytes": kv_cache.pins.num_bytes + 2 * kv_cache.peak_bytes(200),
        "max_num_batched_tokens": 23,
        "spec_tokens": 8,
        "kv_offloading_size": 1,
        "kv_offloading_dir": str(tmp_path),
    }
    with InProcess(checkpoints[kind], threads=2, **settings, **TASKS) as cramped:
        # Every seventh token of the reference is wrong.
        reference = [abs(id - (at % 7 == 6)) for at, id in enumerate(token_ids(alone[0]))]
        drafted, statistics = start(
            cramped, REQUESTS[0], sp_advice_prompt_token_ids=reference
        ).result()
        assert drafted == alone[0]
        assert statistics.drafts_offered > statistics.drafts_accepted > 0

        crowd = [start(cramped, request) for request in 2 * REQUESTS]
        assert [each.result()[0] for each in crowd] == 2 * alone
        status = cramped.status()
        assert status.totals.preemptions and status.totals.prefix_cache_hits
        assert status.num_used_blocks == 0

    with InProcess(checkpoints[kind], **settings, **TASKS) as restarted:
        answer, statistics = start(restarted, REQUESTS[0]).result()
        assert answer == alone[0]
        assert statistics.cached_tokens >= 144


@HYBRIDS
def test_a_next_turn_goes_on_from_a_snapshot_that_the_status_shows(checkpoints, kind):
    with InProcess(checkpoints[kind]) as decoder:
        reply = token_ids(decoder.generate(STEM, max_tokens=90)[0])
        status, (_, slot_bytes) = decoder.status(), decoder.model.runner.kv.layout.groups[-1]
        assert (status.state_bytes, status.snapshot_bytes) == (0, 2 * slot_bytes)
        for old, cached in [(STEM + reply, 192), (STEM[:-16], 128)]:
            answer, statistics = decoder.generate([*old, 7, 7, 7])
            assert statistics.cached_tokens == cached
            assert answer == decoder.generate([*old, 7, 7, 7], cache_salt="cold")[0]


@pytest.mark.parametrize("kind", MODELS)
def test_a_retry_goes_on_from_where_its_client_gave_up(checkpoints, kind):
    prompt = prompt_of(0, 400)
    with InProcess(checkpoints[kind], max_num_batched_tokens=50) as decoder:
        first = Pending()
        engine, run = decoder.model.engine, decoder.model.runner.run

        def give_up_at_300(plan):
            if engine.totals.prompt_tokens == 250:
                decoder.service.cancel_all(first)
            return run(plan)

        decoder.model.runner.run = give_up_at_300
        decoder.service.generate(first, "", GenerationRequest(prompt=prompt))
        with pytest.raises(RequestError, match="cancelled"):
            first.result()
        answer, statistics = decoder.generate(prompt)

        assert 256 <= statistics.cached_tokens <= 300
        assert answer == decoder.generate(prompt, cache_salt="cold")[0]


def test_memory_passes_between_groups_and_stays_within_the_budget(checkpoints):
    budget = 2**20
    settings = {"kv_cache_memory_bytes": budget, "block_size": 128}
    with InProcess(checkpoints["delta net"], **settings) as decoder:
        pools, sizes = decoder.model.runner.kv.pools, []
        # Long prompts fill the pool with blocks, and short ones with snapshots.
        for length, count in [(900, 6), (150, 30), (900, 6)]:
            for seed in range(count):
                decoder.generate(prompt_of(seed + len(sizes), length), max_tokens=1)
            sizes.append([resident_bytes(pool) for pool in pools])
    assert sizes[1][0] < sizes[0][0] and sizes[2][1] < sizes[1][1]
    assert all(0.8 * budget < sum(each) <= budget for each in sizes)


def test_the_cache_modes_of_a_hybrid(checkpoints):
    def cached_tokens(**settings):
        with InProcess(checkpoints["delta net"], **settings) as decoder:
            decoder.generate(STEM)
            return [decoder.generate(each)[1].cached_tokens for each in (STEM, STEM[:110])]

    assert cached_tokens() == [128, 0]
    assert cached_tokens(mamba_cache_mode="all", mamba_block_size=32) == [128, 96]
    assert cached_tokens(mamba_cache_mode="none") == [0, 0]
    with pytest.raises(SetupError, match="--mamba-cache-mode is for models with recurrent"):
        InProcess(checkpoints["experts"], mamba_cache_mode="all")
