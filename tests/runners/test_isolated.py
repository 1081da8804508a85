"""A runner in which the shape of its run leaves a mark on every token still gives one answer."""

import random
from dataclasses import replace

import pytest

from despina.engine.events import Ended
from tests.engine.test_any_load import answer, make_request
from tests.support.exports import export_folder
from tests.support.in_process import InProcess, prompt_of
from tests.support.toy_runner import DENSE, WINDOWED, drain, toy_engine


def touchy_engine(**fields):
    engine, runner = toy_engine(**fields)
    run = runner.run

    def marked(span, num_spans):
        shape = (num_spans, span.start, len(span.token_ids), max(1, span.num_outputs))
        return replace(span, token_ids=[(each, shape) for each in span.token_ids])

    runner.run = lambda plan: run(
        replace(plan, spans=[marked(span, len(plan.spans)) for span in plan.spans])
    )
    return engine


def count_differences(groups, is_isolated):
    def alone(seed):
        engine = touchy_engine(groups=groups, num_blocks=200, is_isolated=is_isolated)
        engine.submit(make_request(seed, with_drafts=False))
        return answer(drain(engine), str(seed))

    num_different = num_hits = num_preemptions = 0
    for load in range(12):
        rng, seeds = random.Random(load), range(load * 100, load * 100 + 12)
        engine = touchy_engine(
            groups=groups,
            num_blocks=20 * sum(size for _, size in groups),
            budget=rng.choice([1, 3, 7, 100]),
            draft_tokens=2,
            is_isolated=is_isolated,
        )
        events = []
        for seed in seeds:
            engine.submit(make_request(seed, with_drafts=True))
            events += [event for _ in range(rng.randrange(4)) for event in engine.step()]
        events += drain(engine)
        assert not (is_isolated and any(each.error for each in events if isinstance(each, Ended)))
        num_different += sum(answer(events, str(seed)) != alone(seed) for seed in seeds)
        num_hits += engine.totals.prefix_cache_hits
        num_preemptions += engine.totals.preemptions
    assert num_hits and num_preemptions
    return num_different


@pytest.mark.parametrize("groups", [DENSE, WINDOWED], ids=["dense", "windowed"])
def test_no_load_changes_an_isolated_answer(groups):
    assert count_differences(groups, is_isolated=True) == 0


def test_without_isolation_the_same_loads_do(caplog):
    caplog.set_level("CRITICAL")
    assert count_differences(DENSE, is_isolated=False) > 50


@pytest.mark.parametrize(
    "export", ["llama-with-past", "llama-merged", "llama-no-cache", "qwen3-genai"]
)
def test_an_export_gives_the_same_bits_alone_and_in_a_crowd(tmp_path, export):
    folder, stem = export_folder(export, tmp_path / export), prompt_of(0, 20)
    prompts = [stem + prompt_of(seed, 3 * seed) for seed in range(1, 7)]
    with InProcess(folder, "auto", runner="stock", enable_prefix_caching=False) as decoder:
        assert decoder.model.description.batch_invariant
        # A next turn, whose prompt holds what an earlier request has generated.
        reply = decoder.generate(prompts[2])[0][0]
        prompts.append(prompts[2] + [token.token_id for token in reply])
        expected = [decoder.generate(prompt)[0] for prompt in prompts]
    with InProcess(folder, "auto", runner="stock", max_num_batched_tokens=24) as decoder:
        for _ in range(2):
            results = [each.result() for each in list(map(decoder.start, prompts))]
            assert [found for found, _ in results] == expected
        assert all(statistics.cached_tokens for _, statistics in results)
