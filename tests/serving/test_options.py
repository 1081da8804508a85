"""Each generation option does what it says, through real Triton."""

import json
import math

import numpy as np
import pytest

from tests.support.direct import Direct, Refused, chosen_logprobs

PROMPT = "Once upon a time"
CHAT = [{"role": "user", "content": "Hello"}]
EOS = 2


@pytest.fixture(scope="module")
def tiny(tiny_server):
    return Direct(tiny_server, "tiny")


@pytest.fixture(scope="module")
def scripted(scripted_server):
    return Direct(scripted_server, "scripted")


@pytest.fixture(scope="module")
def usual(tiny):
    """The greedy reply, with the logits behind it."""
    return tiny.generate(PROMPT, max_tokens=40, return_logits=True, logprobs=0)


def softmax(logits):
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def first_new(token_ids, start):
    return next(i for i in range(start, len(token_ids)) if token_ids[i] not in token_ids[:i])


def test_logits_are_the_rows_that_the_tokens_came_from(tiny, usual):
    assert usual["logits"].argmax(1).tolist() == usual["ids"]
    sliced = tiny.generate(PROMPT, max_tokens=40, return_logits=True, select_tokens_id=[7, 3])
    assert sliced["ids"] == usual["ids"]
    np.testing.assert_array_equal(sliced["logits"], usual["logits"][:, [7, 3]])


def test_probabilities_and_their_sum_are_the_raw_ones(tiny):
    options = {"temperature": 2, "seed": 1, "presence_penalty": 1, "return_logits": True}
    reply = tiny.generate(PROMPT, **options, return_softmax_probs=True, return_cum_log_probs=True)
    expected = softmax(reply["logits"])[range(len(reply["ids"])), reply["ids"]]
    np.testing.assert_allclose(reply["softmax_probs"], expected, rtol=1e-4)
    assert reply["cumulative_logprob"][0] == pytest.approx(np.log(expected).sum(), abs=1e-3)


@pytest.mark.parametrize(
    ("options", "keeps"),
    [
        ({}, lambda probs: probs > 0),
        ({"top_k": 3}, lambda probs: probs >= np.sort(probs)[-3]),
        ({"min_p": 0.3}, lambda probs: probs >= 0.3 * probs.max()),
        ({"top_p": 0.6}, lambda probs: (probs * (probs > probs[:, None])).sum(1) < 0.6),
    ],
)
def test_all_probs_is_the_distribution_that_is_drawn_from(tiny, usual, options, keeps):
    probs = softmax(usual["logits"][0] / 3)
    expected = probs * keeps(probs)
    reply = tiny.generate(PROMPT, temperature=3, max_tokens=1, return_all_probs=True, **options)
    np.testing.assert_allclose(reply["all_probs"][0], expected / expected.sum(), atol=1e-6)


def test_top_p_decays_to_its_minimum_and_resets(tiny):
    def kept_mass(**options):
        reply = tiny.generate(
            PROMPT, temperature=20, seed=1, max_tokens=4, ignore_eos=True, top_p=0.8,
            top_p_decay=0.5, return_all_probs=True, return_logits=True, **options,
        )  # fmt: skip
        return (softmax(reply["logits"] / 20) * (reply["all_probs"] > 0)).sum(1), reply["ids"]

    mass, token_ids = kept_mass(top_p_min=0.3)
    assert mass == pytest.approx([0.8, 0.4, 0.3, 0.3], abs=0.02)
    assert kept_mass(top_p_reset_ids=token_ids[1])[0] == pytest.approx(
        [0.8, 0.4, 0.8, 0.4], abs=0.02
    )


def test_a_seed_fixes_the_answer_and_no_seed_does_not(tiny):
    def sample(**options):
        return tuple(tiny.generate(PROMPT, temperature=5, ignore_eos=True, **options)["ids"])

    assert sample(seed=1) == sample(random_seed=1)
    assert len({sample(seed=1), sample(seed=2), sample(), sample()}) == 4


@pytest.mark.parametrize("option", ["frequency_penalty", "presence_penalty"])
def test_usage_penalties(tiny, option):
    reply = tiny.generate(PROMPT, max_tokens=60, return_logits=True, **{option: -2})
    uses = np.cumsum(np.eye(reply["logits"].shape[1])[reply["ids"]], 0)
    earlier = np.vstack([np.zeros_like(uses[0]), uses[:-1]])
    penalised = reply["logits"] + 2 * (earlier if option == "frequency_penalty" else earlier > 0)
    assert reply["ids"] == penalised.argmax(1).tolist() != reply["logits"].argmax(1).tolist()


def test_bias_and_allowed_tokens(tiny):
    assert tiny.generate(PROMPT, max_tokens=3, logit_bias={"77": 100})["ids"] == [77] * 3
    assert set(tiny.generate(PROMPT, allowed_token_ids=[70, 71])["ids"]) <= {70, 71}


def test_a_bad_word_is_never_written(tiny):
    [word_id] = tiny.generate("q", max_tokens=1)["prompt_token_ids"].tolist()
    options = {"max_tokens": 4, "logit_bias": {word_id: 100}}
    assert tiny.generate(PROMPT, **options)["text"] == "qqqq"
    assert "qqq" not in tiny.generate(PROMPT, **options, bad_words=["qqq"])["text"]


def test_eos_and_what_delays_it(tiny):
    def count(**options):
        return len(tiny.generate(PROMPT, max_tokens=9, logit_bias={EOS: 100}, **options)["ids"])

    assert (count(), count(min_tokens=4), count(ignore_eos=True)) == (1, 5, 9)


def test_special_tokens_are_shown_on_request(tiny):
    options = {"max_tokens": 1, "logit_bias": {EOS: 100}, "ignore_eos": True}
    assert tiny.generate(PROMPT, **options)["text"] == ""
    assert tiny.generate(PROMPT, **options, skip_special_tokens=False)["text"] == "<|im_end|>"


@pytest.mark.parametrize("shows_stop", [False, True])
@pytest.mark.parametrize("length", [1, 3])
def test_token_stops(tiny, usual, length, shows_stop):
    end = first_new(usual["ids"], 5) + 1
    stop_ids = usual["ids"][end - length : end]
    stop = {"stop_token_ids": stop_ids} if length == 1 else {"stop_words_list": [[3, 4], stop_ids]}
    reply = tiny.generate(PROMPT, max_tokens=40, include_stop_str_in_output=shows_stop, **stop)
    assert (reply["ids"], reply["finish_reason"]) == (usual["ids"][:end], ["stop"])
    shown = tiny.generate(PROMPT, max_tokens=end if shows_stop else end - length)
    assert reply["text"] == shown["text"]


def test_the_start_of_a_token_stop_is_shown_if_the_reply_ends_there(tiny, usual):
    reply = tiny.generate(PROMPT, max_tokens=40, stop_words_list=[[*usual["ids"][-2:], 3]])
    assert (reply["text"], reply["finish_reason"]) == (usual["text"], ["length"])


def test_a_stop_string_ends_a_reply_inside_a_run_of_accepted_drafts(drafting_server):
    scripted = Direct(drafting_server, "scripted")
    stop = "tick tock" * 9
    reply = scripted.generate("/forever", max_tokens=99, stop=stop, include_stop_str_in_output=True)
    assert (reply["text"], reply["statistics"]["output_tokens"]) == (stop, 18)
    assert reply["statistics"]["drafts_accepted"] > 0


def test_min_tokens_holds_off_a_stop_string(scripted):
    assert scripted.generate("/forever", stop=" tock", min_tokens=3)["text"] == "tick tocktick"


def test_a_stream_can_carry_the_whole_text_so_far(scripted):
    options = {"max_new_tokens": 3, "is_streaming": True, "return_incremental": False}
    texts = [each["text_output"][0] for each in scripted.call(options, text_input="/forever")]
    assert texts == ["tick", "tick tock", "tick tocktick"]


def test_thinking_is_cut_at_its_budget(tiny, usual):
    options = {"in_think_mode": True, "max_thinking_tokens": 3, "end_think_token_ids": [70, 71]}
    reply = tiny.generate(PROMPT, max_tokens=9, **options)
    assert reply["ids"][:5] == [*usual["ids"][:3], 70, 71]
    assert (
        reply["reasoning_output"][0].strip() == tiny.generate(PROMPT, max_tokens=3)["text"].strip()
    )
    answer = tiny.generate([*reply["prompt_token_ids"].tolist(), *reply["ids"][:5]], max_tokens=4)
    assert reply["text"].strip() == answer["text"].strip()


def test_a_model_that_does_not_think_meets_any_budget(tiny, usual):
    assert tiny.generate(PROMPT, max_tokens=9, max_thinking_tokens=0)["ids"] == usual["ids"][:9]


def test_loss(tiny, usual):
    text_ids = usual["prompt_token_ids"].tolist() + usual["ids"]
    losses = tiny.generate(text_ids, max_tokens=0, calculate_loss=2)["loss"]
    assert len(losses) == len(text_ids) - 1
    np.testing.assert_allclose(-losses[-40:], chosen_logprobs(usual["logprobs"][0]), atol=1e-6)
    perplexity = tiny.generate(text_ids, max_tokens=1, calculate_loss=1)["loss"]
    assert perplexity == pytest.approx([math.exp(losses.mean())], rel=1e-4)


def test_truncation_keeps_the_end_of_the_prompt(tiny):
    assert tiny.generate([5, 6, 7], truncate_prompt_tokens=2)["prompt_token_ids"].tolist() == [6, 7]
    fitted = tiny.generate([5] * 3000, truncate_prompt_tokens=-1, max_tokens=8, ignore_eos=True)
    assert (len(fitted["prompt_token_ids"]), len(fitted["ids"])) == (2040, 8)
    greedy_for_room = tiny.generate([5] * 29, truncate_prompt_tokens=-1, max_tokens=2048)
    assert len(greedy_for_room["prompt_token_ids"]) == 29


@pytest.mark.parametrize("hint", ["prediction", "sp_advice_prompt_token_ids", "sp_edit"])
def test_a_reference_saves_steps_and_changes_nothing(drafting_server, usual, hint):
    tiny = Direct(drafting_server, "tiny")
    options = {
        "prediction": {"prediction": usual["text"]},
        "sp_advice_prompt_token_ids": {"sp_advice_prompt_token_ids": usual["ids"]},
        "sp_edit": {"sp_advice_prompt_token_ids": usual["ids"], "sp_edit": True},
    }[hint]
    reply = tiny.generate(PROMPT, max_tokens=40, sp_input_lookup=False, **options)
    assert reply["ids"] == usual["ids"]
    assert reply["statistics"]["steps"] == 40 - reply["statistics"]["drafts_accepted"] < 35


def test_an_edit_cursor_follows_a_reference_that_a_lookup_gets_lost_in(drafting_server):
    scripted = Direct(drafting_server, "scripted")
    token_ids = scripted.generate("/forever", max_tokens=60)["ids"]
    reference = [*token_ids[:14], 3, *token_ids[14:]]

    def accepted(sp_edit):
        options = {"sp_advice_prompt_token_ids": reference, "sp_input_lookup": False}
        reply = scripted.generate("/forever", max_tokens=60, sp_edit=sp_edit, **options)
        return reply["statistics"]["drafts_accepted"]

    assert accepted(sp_edit=True) > accepted(sp_edit=False)


@pytest.mark.parametrize(
    ("options", "drafts"),
    [({}, True), ({"sp_input_lookup": False}, False), ({"force_disable_sp_run": True}, False)],
)
def test_lookup_drafts_are_on_unless_turned_off(drafting_server, options, drafts):
    scripted = Direct(drafting_server, "scripted")
    reply = scripted.generate("/forever", max_tokens=30, **options)
    assert reply["text"] == "tick tock" * 15
    assert (reply["statistics"]["drafts_offered"] > 0) == drafts


def test_statistics_and_timeline(tiny):
    prompt, options = [9] * 40, {"cache_salt": "statistics", "force_disable_sp_run": True}
    first = tiny.generate(prompt, max_tokens=3, global_request_id=7, gen_timeline=True, **options)
    counts = {"prompt_tokens": 40, "cached_tokens": 0, "output_tokens": 3, "steps": 3}
    statistics = first["statistics"]
    assert statistics.items() >= {**counts, "global_request_id": 7}.items()
    assert 0 < statistics["wait_ms"] < statistics["first_token_ms"] < statistics["total_ms"]
    spans = json.loads(first["timeline"][0])["traceEvents"]
    assert [(span["name"], span["args"]["tokens"]) for span in spans] == [
        ("queue", 0),
        ("prefill", 40),
        ("decode", 1),
        ("decode", 1),
    ]
    assert tiny.generate(prompt, **options)["statistics"]["cached_tokens"] == 32
    assert tiny.generate(prompt, cache_salt="another")["statistics"]["cached_tokens"] == 0


def test_a_deadline_has_its_own_error_code(tiny):
    with pytest.raises(Refused, match=r"^timeout: "):
        tiny.generate(PROMPT, max_tokens=2000, n=64, ignore_eos=True, timeout_ms=20)
    assert len(tiny.generate(PROMPT, max_tokens=2, timeout_ms=2**62)["ids"]) == 2


def test_stop_tokens_that_no_beam_meets_change_nothing(tiny):
    options = {"num_beams": 3, "n": 3, "max_tokens": 5, "allowed_token_ids": list(range(10, 60))}
    beams = tiny.generate(PROMPT, **options)["choices"]
    assert tiny.generate(PROMPT, **options, stop_token_ids=list(range(60, 200)))["choices"] == beams


def test_use_beam_search_is_as_wide_as_n(tiny):
    beams = tiny.generate(PROMPT, num_beams=3, num_return_sequences=3)["choices"]
    assert tiny.generate(PROMPT, use_beam_search=True, n=3)["choices"] == beams
    assert len(set(map(tuple, beams))) == 3


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"num_beams": 2, "guided_regex": "a"}, "num_beams .* structured_outputs"),
        ({"num_beams": 2, "temperature": 0.5}, "num_beams .* temperature"),
        ({"num_beams": 2, "stop": "a"}, "num_beams .* stop"),
        ({"num_beams": 2, "n": 3}, "n may not exceed num_beams"),
        ({"length_penalty": 2}, "length_penalty .* num_beams"),
        ({"ignore_eos": True, "guided_regex": "a"}, "ignore_eos .* structured_outputs"),
        ({"min_tokens": 9, "tool_choice": "required"}, "min_tokens .* tool_choice"),
        ({"beam_width": 2, "guided_json": {"type": "integer"}}, "num_beams .* structured_outputs"),
        ({"force_disable_sp_run": True, "sp_edit": True}, "force_disable_sp_run .* sp_edit"),
        ({"select_tokens_id": [1]}, "select_tokens_id .* return_logits"),
        ({"min_tokens": 5, "max_tokens": 2}, "min_tokens .* max_tokens"),
        ({"return_logits": True, "n": 128, "max_tokens": 2000}, "the limit is 67,108,864"),
        ({"allowed_token_ids": [EOS], "min_tokens": 1}, "no token that may be generated"),
        ({"priority": 1}, "--scheduling-policy"),
        ({"task_id": "nope"}, "no task named 'nope'"),
        ({"adapter_name": "nope"}, "^model_not_found: .* no adapter named 'nope'"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_by_name(tiny, options, names):
    with pytest.raises(Refused, match=names):
        tiny.generate(CHAT, **options)
