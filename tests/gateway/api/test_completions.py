import math

import pytest

from tests.support.wire import answer, chunks, refusal

COMPLETIONS = "/v1/completions"
BOS = "<|endoftext|>"
GREEDY = {"temperature": 0, "max_tokens": 6}


def choice(server, prompt, **fields):
    return answer(server, COMPLETIONS, prompt=prompt, **fields)["choices"][0]


def tokens_of(server, prompt):
    return answer(server, "/tokenize", prompt=prompt)["tokens"]


def test_every_prompt_shape_gives_one_choice_for_each_prompt(tiny_server):
    texts = ["One fine day", "and then"]
    ids = [tokens_of(tiny_server, text) for text in texts]
    alone = [choice(tiny_server, text, **GREEDY)["text"] for text in texts]
    assert alone[0] != alone[1]

    for prompt, expected in [(texts, alone), (ids, alone), (ids[0], alone[:1])]:
        reply = answer(tiny_server, COMPLETIONS, prompt=prompt, **GREEDY)
        assert [(c["index"], c["text"]) for c in reply["choices"]] == list(enumerate(expected))


def test_choices_are_numbered_prompt_by_prompt_in_a_stream_too(scripted_server):
    request = {"prompt": ["/hello", "/count"], "n": 2}
    expected = ["Hello there."] * 2 + [" 5 6 7 8 9"] * 2
    reply = answer(scripted_server, COMPLETIONS, **request)
    assert [each["text"] for each in reply["choices"]] == expected
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (2, 18)

    texts = [""] * 4
    for chunk in chunks(scripted_server, COMPLETIONS, **request):
        texts[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
    assert texts == expected


def test_the_default_length_is_16_tokens(scripted_server):
    assert choice(scripted_server, "/forever")["text"] == "tick tock" * 8


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": []},
        {"prompt": ""},
        {"prompt": [[]]},
        {"prompt": [1, "a"]},
        {"prompt": [-1]},
        {"prompt": [10**6]},
        {"prompt": ["a"] * 129},
        {"n": 9, "prompt": ["a"] * 128},
        {"logprobs": 20, "echo": True, "n": 128, "prompt": "a" * 400},
        {"suffix": 5, "prompt": "a"},
        {"calculate_loss": 1, "prompt": ["ab", "cd"]},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_a_bad_request_names_its_field(scripted_server, fields):
    error = refusal(scripted_server, COMPLETIONS, **fields)
    assert error["param"].partition(".")[0] == next(iter(fields))


@pytest.mark.parametrize(("max_tokens", "num_generated"), [(0, 0), (1, 1)])
def test_echo_scores_every_token_even_eos_and_from_the_cache(
    scripted_server, max_tokens, num_generated
):
    prompt = "No cue here, so the very first token sampled is the end of the text."
    request = {"echo": True, "logprobs": 1, "max_tokens": max_tokens}
    first, again = (choice(scripted_server, prompt, **request) for _ in range(2))

    assert first == again
    assert first["text"] == prompt
    scores = first["logprobs"]
    length = len(tokens_of(scripted_server, prompt)) + num_generated
    assert {len(column) for column in scores.values()} == {length}
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    rows = zip(scores["tokens"], scores["token_logprobs"], scores["top_logprobs"], strict=True)
    assert all(top[token] == logprob for token, logprob, top in list(rows)[1:])


def test_text_offsets_point_at_their_tokens(pieces_server):
    reply = choice(pieces_server, "the word", echo=True, logprobs=0, **GREEDY)
    tokens, offsets = reply["logprobs"]["tokens"], reply["logprobs"]["text_offset"]
    assert (tokens[:2], offsets[:2]) == ([BOS, " the"], [0, 0])
    assert len(tokens) > 6
    for token, offset in zip(tokens[2:], offsets[2:], strict=True):
        assert reply["text"].startswith(token, offset)


def test_a_stream_with_echo_and_logprobs_adds_up_to_the_plain_reply(tiny_server):
    request = {"prompt": "Día", "echo": True, "logprobs": 2, **GREEDY}
    plain = answer(tiny_server, COMPLETIONS, **request)["choices"][0]
    pieces = [chunk["choices"][0] for chunk in chunks(tiny_server, COMPLETIONS, **request)]

    assert "".join(piece["text"] for piece in pieces) == plain["text"]
    for name, column in plain["logprobs"].items():
        assert [value for piece in pieces for value in piece["logprobs"][name]] == column


def test_one_bos_is_added_to_text_and_chats_and_none_to_ids(pieces_server):
    def prompt_ids(prompt):
        return choice(pieces_server, prompt, max_tokens=1, return_token_ids=True)[
            "prompt_token_ids"
        ]

    (bos,) = answer(pieces_server, "/tokenize", prompt=BOS, add_special_tokens=False)["tokens"]
    chat = answer(pieces_server, "/tokenize", messages=[{"role": "user", "content": "Hi"}])
    for ids in (prompt_ids("the word"), chat["tokens"]):
        assert (ids[0], ids.count(bos)) == (bos, 1)
    assert prompt_ids([70, 71]) == [70, 71]


def test_the_scores_agree_with_each_other(tiny_server):
    flags = ("return_token_ids", "return_softmax_probs", "return_cum_log_probs")
    reply = choice(
        tiny_server,
        "Hi",
        logprobs=0,
        return_tokens_as_token_ids=True,
        **dict.fromkeys(flags, True),
        **GREEDY,
    )
    logprobs = reply["logprobs"]["token_logprobs"]
    assert reply["logprobs"]["tokens"] == [f"token_id:{each}" for each in reply["token_ids"]]
    assert reply["softmax_probs"] == pytest.approx(list(map(math.exp, logprobs)))
    assert reply["cumulative_logprob"] == pytest.approx(sum(logprobs))


def test_prompt_logprobs_and_loss_tell_the_same_story(tiny_server):
    request = {"prompt": "One fine day", "max_tokens": 0}
    reply = answer(tiny_server, COMPLETIONS, prompt_logprobs=1, calculate_loss=2, **request)
    first, *positions = reply["choices"][0]["prompt_logprobs"]
    ids = tokens_of(tiny_server, request["prompt"])[1:]
    losses = [-scores[str(each)]["logprob"] for scores, each in zip(positions, ids, strict=True)]

    assert first is None
    assert all(1 in [score["rank"] for score in scores.values()] for scores in positions)
    assert reply["loss"] == pytest.approx(losses)
    perplexity = answer(tiny_server, COMPLETIONS, calculate_loss=1, **request)["loss"]
    assert perplexity == pytest.approx([math.exp(sum(losses) / len(losses))])


def test_timings_and_the_timeline_come_only_when_asked_for(tiny_server):
    request = {"prompt": "Hi", "max_tokens": 5, "ignore_eos": True}
    asked = {"return_timings": True, "gen_timeline": True, "global_request_id": 42}
    plain = answer(tiny_server, COMPLETIONS, **request, **asked)
    last_chunk = chunks(tiny_server, COMPLETIONS, **request, **asked)[-1]
    for reply in (plain, last_chunk):
        timings = reply["timings"]
        assert (timings["output_tokens"], timings["global_request_id"]) == (5, 42)
        assert 0 < timings["first_token_ms"] <= timings["total_ms"]
        assert reply["timeline"]["traceEvents"]

    repeated = answer(tiny_server, COMPLETIONS, seed=plain["timings"]["seed"], **request)
    assert repeated["choices"] == plain["choices"]
    assert repeated.keys() == {"id", "object", "created", "model", "choices", "usage"}


def test_options_are_known_by_their_other_names_too(scripted_server):
    assert choice(scripted_server, "/forever", max_new_tokens=2)["text"] == "tick tock"
    chat_style = choice(scripted_server, "/forever", max_completion_tokens=1, logprobs=False)
    assert (chat_style["text"], chat_style["logprobs"]) == ("tick", None)
    beams = {"num_beams": 3, "num_return_sequences": 2, "max_tokens": 2}
    best, second = answer(scripted_server, COMPLETIONS, prompt="/forever", **beams)["choices"]
    assert best["text"] == "tick tock" != second["text"]


def test_a_long_prompt_streams_its_progress_to_a_client_that_asks(scripted_server):
    request = {"prompt": "p" * 1200 + "/hello", "return_progress": True}

    def counts():
        sent = chunks(scripted_server, COMPLETIONS, **request)
        assert "".join(chunk["choices"][0]["text"] for chunk in sent) == "Hello there."
        reports = [chunk["prompt_progress"] for chunk in sent if "prompt_progress" in chunk]
        return [(each["cache"], each["processed"], each["total"]) for each in reports]

    assert counts() == [(0, 512, 1201), (0, 1024, 1201), (0, 1201, 1201)]
    assert counts() == [(1200, 1201, 1201)]
    assert "prompt_progress" not in answer(scripted_server, COMPLETIONS, **request)


def test_dry_breaks_a_loop_unless_a_breaker_is_in_it(scripted_server):
    request = {"prompt": "/forever", "temperature": 0, "dry_multiplier": 100, "dry_base": 10}
    assert choice(scripted_server, **request)["text"].startswith("tick tock" * 2)
    assert choice(scripted_server, **request)["text"] != "tick tock" * 8
    for off in {"dry_sequence_breakers": ["oc"]}, {"dry_penalty_last_n": 0}:
        assert choice(scripted_server, **request, **off)["text"] == "tick tock" * 8


def test_an_overflow_at_the_models_own_maximum_advises_no_flag(scripted_server):
    error = refusal(scripted_server, COMPLETIONS, prompt="p" * 5000)
    assert error["message"].endswith("maximum context length is 4096 tokens. Shorten it.")
