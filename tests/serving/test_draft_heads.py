"""A draft head in a whole decoder: it changes no answer, and no load changes its guesses."""

from dataclasses import astuple

import numpy as np
import pytest

from despina.convert import SourceSettings, prepare, prepare_drafter
from despina.engine.draft_head import HeadDrafter
from despina.errors import SetupError
from despina.formats.manifest import Manifest
from despina.protocol.calls import GenerationRequest
from despina.runners import open_runner
from despina.runners.direct import DirectBatch
from despina.settings import DecoderSettings
from tests.support import towers
from tests.support.families import write_case
from tests.support.heads import recording, write_head
from tests.support.in_process import InProcess, Pending, prompt_of
from tests.support.pictures import as_base64, noise

STEM = prompt_of(0, 100)
REQUESTS = [
    (STEM + prompt_of(1, 20), {}),
    (STEM[:96] + prompt_of(2, 45), {"temperature": 1, "seed": 1}),
    (STEM + prompt_of(3, 3), {"temperature": 0.7, "seed": 2, "n": 2}),
    (prompt_of(4, 60), {"num_beams": 2}),
    (prompt_of(5, 1), {}),
]


@pytest.fixture
def guesses(monkeypatch):
    """All that heads guess, by the tokens before it."""
    seen, propose = {}, HeadDrafter.propose

    def spy(self, sequences, offer):
        def noting(made):
            for sequence, guess in made.items():
                seen.setdefault((*sequence.token_ids, -1, *sequence.draft_ids), []).append(guess)
            return offer(made)

        propose(self, sequences, noting)

    monkeypatch.setattr(HeadDrafter, "propose", spy)
    return seen


def assert_repeated_alike(guesses):
    assert sum(len(each) > 1 for each in guesses.values()) > 20
    assert {len(set(each)) for each in guesses.values()} == {1}


def start(decoder, request, **more):
    prompt, options = request
    return decoder.start(prompt, **{"max_tokens": 16, "sp_input_lookup": False, **options, **more})


@pytest.mark.parametrize("name", ["qwen3_next", "glm4_moe_lite", "eagle3", "gemma4_assistant"])
def test_chunks_the_cache_and_preemption_change_no_answer_and_no_guess(name, guesses, tmp_path):
    target, head = write_head(tmp_path, name)
    with InProcess(target, spec_method="none") as plain:
        answers = [start(plain, each).result()[0] for each in REQUESTS]
    drafts = {"spec_tokens": 2}
    if head:
        drafts["spec_model"] = str(prepare_drafter(str(head), SourceSettings()))
    with InProcess(target, **drafts) as roomy:
        alone = [start(roomy, each, cache_salt=str(each)).result()[0] for each in REQUESTS]
        budget = 2 * roomy.model.engine.kv_cache.peak_bytes(150)
    assert alone == answers

    with InProcess(
        target, kv_cache_memory_bytes=budget, max_num_batched_tokens=23, **drafts
    ) as tight:
        crowd = [start(tight, each) for each in 2 * REQUESTS]
        assert [each.result()[0] for each in crowd] == 2 * answers
        status = tight.status()
    assert status.totals.preemptions and status.totals.prefix_cache_hits
    assert status.num_used_blocks == 0
    assert_repeated_alike(guesses)


def test_a_head_guesses_the_same_after_drafts_that_were_accepted(guesses, tmp_path):
    target, _ = write_head(tmp_path, "qwen3_5")
    with InProcess(target, spec_tokens=7) as decoder:
        answer, _ = start(decoder, REQUESTS[0], max_tokens=80).result()
        # A reference drafts the first half, and then the head takes over.
        reference = [token.token_id for token in answer[0][:40]]
        more = {"max_tokens": 80, "sp_advice_prompt_token_ids": reference, "cache_salt": "new"}
        again, statistics = start(decoder, REQUESTS[0], **more).result()
    assert again == answer and statistics.drafts_accepted > 30
    assert_repeated_alike(guesses)


def test_a_head_drafts_after_an_image(guesses, tmp_path):
    shapes = towers.recording("qwen3_5")["shapes"]
    shapes |= recording("qwen3_5")["shapes"]
    target = towers.write_seeing(tmp_path, "qwen3_5", shapes)
    image = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{as_base64(noise(64, 48))}"},
    }

    def ask(decoder):
        options = {"temperature": 0, "max_tokens": 20, "ignore_eos": True, "logprobs": 1}
        options["sp_input_lookup"] = False
        messages = [{"role": "user", "content": [image, {"type": "text", "text": "Say." * 9}]}]
        request = GenerationRequest(messages=messages, options=options)
        decoder.service.generate(pending := Pending(), "", request)
        return pending.result()

    with InProcess(target, spec_method="none") as plain:
        answer, _ = ask(plain)
    with InProcess(target, spec_tokens=2, max_num_batched_tokens=7) as decoder:
        (cold, _), (warm, statistics) = ask(decoder), ask(decoder)
    assert cold == warm == answer and statistics.cached_tokens
    assert_repeated_alike(guesses)


def test_vllms_names_ask_for_a_head_and_a_model_without_one_is_refused(tmp_path):
    assert DecoderSettings(spec_method="qwen3_next_mtp").spec_method == "mtp"
    with pytest.raises(SetupError, match="no draft head"):
        InProcess(write_case(tmp_path, "qwen3_5_text"), spec_method="deepseek_mtp")


def test_a_draft_model_has_4_bits_if_its_target_has(tmp_path):
    folder = str(write_case(tmp_path, "smollm2"))
    for asked, got in [("int4", "int4"), ("none", "int8")]:
        drafter = prepare_drafter(folder, SourceSettings(quantization=asked))
        assert Manifest.read(drafter).quantization == got


def test_a_head_changes_no_routes_or_hidden_states_and_comes_back_with_the_weights(tmp_path):
    target, _ = write_head(tmp_path, "glm4_moe")
    model, results = prepare(str(target), SourceSettings()), []
    for method in ("mtp", "none"):
        settings = DecoderSettings(spec_method=method, enable_return_routed_experts=True, threads=1)
        runner = open_runner(model.folder, model.manifest, settings)
        runner.unload()
        runner.load()
        results.append(DirectBatch(runner).run([STEM, STEM[:9]], 2, wants_hidden_states=True))
    np.testing.assert_equal(*map(astuple, results))
