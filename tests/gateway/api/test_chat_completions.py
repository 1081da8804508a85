import math

import pytest

from tests.support.wire import answer, chunks, refusal, user

CHAT = "/v1/chat/completions"


def message(server, text, **fields):
    return answer(server, CHAT, messages=user(text), **fields)["choices"][0]["message"]


def prompt_of(server, messages, **fields):
    reply = answer(server, CHAT, messages=messages, max_tokens=1, return_token_ids=True, **fields)
    return answer(server, "/detokenize", tokens=reply["prompt_token_ids"])["prompt"]


def test_the_sdk_reads_a_plain_reply_and_a_stream_alike(scripted):
    request = {"model": "scripted", "messages": user("/hello")}
    plain = scripted.chat.completions.create(**request)
    with scripted.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()

    for reply in (plain, streamed):
        assert reply.model == "scripted"
        assert reply.choices[0].message.content == "Hello there."
        assert reply.choices[0].finish_reason == "stop"
    assert plain.usage.completion_tokens == 4
    assert plain.usage.total_tokens == plain.usage.prompt_tokens + 4


def test_null_and_empty_mean_absent_and_unknown_fields_are_ignored(scripted_server):
    absent = dict.fromkeys(["temperature", "model", "stream", "n", "tool_choice", "audio"])
    unknown = {"store": True, "metadata": {"a": "b"}, "user": "me", "next_years_field": [1]}
    echoed = {"role": "assistant", "content": "Hi", "refusal": None, "annotations": []}
    messages = [*user("Hi"), echoed, *user("/hello")]
    reply = answer(scripted_server, CHAT, messages=messages, tools=[], stop=[], **absent, **unknown)
    assert reply["choices"][0]["message"]["content"] == "Hello there."


@pytest.mark.parametrize(
    "fields",
    [
        {"audio": {"voice": "alloy"}},
        {"best_of": 2},
        {"chat_template": "{{ messages }}"},
        {"mirostat": 2},
        {"modalities": ["audio"]},
        {"return_all_probs": True},
        {"return_hidden_states": True},
        {"return_logits": True},
        {"select_tokens_id": [1]},
        {"top_logprobs": 2},
        {"top_logprobs": 21, "logprobs": True},
        {"verbosity": "loud"},
        {"web_search_options": {}},
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "json_object"}, "guided_regex": "a"},
    ],
    ids=str,
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(scripted_server, fields):
    error = refusal(scripted_server, CHAT, messages=user("/hello"), **fields)
    assert error["param"].partition(".")[0] == next(iter(fields))


def test_text_parts_are_joined_in_any_role_and_developer_is_system(scripted_server):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": role, "content": parts} for role in ("developer", "assistant", "user")]
    turns = [f"<|im_start|>{role}\na\nb<|im_end|>\n" for role in ("system", "assistant", "user")]
    assert prompt_of(scripted_server, messages) == "".join(turns) + "<|im_start|>assistant\n"


def test_an_image_for_a_text_model_is_refused(scripted_server):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    assert "only text" in refusal(scripted_server, CHAT, messages=user([image]))["message"]


def test_max_completion_tokens_wins_over_max_tokens(scripted_server):
    reply = message(scripted_server, "/forever", max_tokens=9, max_completion_tokens=2)
    assert reply["content"] == "tick tock"


@pytest.mark.parametrize("limit", [None, 10**12])
def test_a_chat_runs_to_the_end_of_the_context_and_says_so(scripted_server, limit):
    reply = answer(scripted_server, CHAT, messages=user("x" * 4000 + "/forever"), max_tokens=limit)
    assert reply["choices"][0]["finish_reason"] == "length"
    assert reply["usage"]["total_tokens"] == 4096


def test_a_prompt_over_the_context_gives_both_counts(scripted_server):
    messages = user("x" * 5000)
    count = answer(scripted_server, "/tokenize", messages=messages)["count"]
    error = refusal(scripted_server, CHAT, messages=messages)
    assert error["code"] == "context_length_exceeded"
    words = error["message"].lower().replace(",", "")
    assert "this model's maximum context length is 4096" in words
    assert str(count) in words


@pytest.mark.parametrize("fields", [{"top_p": 0}, {"top_p": 1}, {"temperature": 0}], ids=str)
def test_the_ends_of_the_sampling_ranges_are_accepted(scripted_server, fields):
    assert message(scripted_server, "/hello", **fields)["content"] == "Hello there."


def test_seeded_choices_differ_and_the_prompt_counts_once(tiny_server):
    request = {"messages": user("Hi"), "seed": 7, "max_tokens": 8, "ignore_eos": True}
    one, two = (answer(tiny_server, CHAT, n=n, **request) for n in (1, 2))

    first, second = two["choices"]
    assert first == one["choices"][0]
    assert (second["index"], second["finish_reason"]) == (1, "length")
    assert second["message"] != first["message"]
    assert two["usage"]["prompt_tokens"] == one["usage"]["prompt_tokens"]
    assert two["usage"]["completion_tokens"] == 16


def test_logprobs_have_bytes_and_alternatives(scripted):
    reply = scripted.chat.completions.create(
        model="scripted", messages=user("/emoji"), logprobs=True, top_logprobs=3, max_tokens=3
    )
    tokens = reply.choices[0].logprobs.content
    assert [token.token for token in tokens] == ["A ", r"bytes:\xf0\x9f", r"bytes:\x99\x82"]
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == "A 🙂"
    for token in tokens:
        assert len(token.top_logprobs) == 3
        assert token.top_logprobs[0].token == token.token
        assert math.exp(token.logprob) == pytest.approx(1)


def test_logit_bias_takes_ids_as_strings(scripted_server):
    (z,) = answer(scripted_server, "/tokenize", prompt="z")["tokens"]
    banned = answer(scripted_server, "/tokenize", prompt="q")["tokens"]
    fields = {"allowed_token_ids": [z, *banned], "max_tokens": 3}
    assert message(scripted_server, "Hi", logit_bias={z: 100}, **fields)["content"] == "zzz"
    assert message(scripted_server, "Hi", logit_bias={z: -100}, **fields)["content"] == "qqq"


def test_a_prediction_is_counted_and_changes_nothing(drafting_server):
    request = {"model": "tiny", "messages": user("Hi"), "temperature": 0, "max_tokens": 24}
    free = answer(drafting_server, CHAT, **request)
    prediction = {"type": "content", "content": free["choices"][0]["message"]["content"]}
    predicted = answer(drafting_server, CHAT, prediction=prediction, **request)

    assert predicted["choices"] == free["choices"]
    assert predicted["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] > 0
    assert free["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] == 0


def test_thinking_goes_to_the_reasoning_field(scripted_server):
    reply = answer(scripted_server, CHAT, messages=user("/ponder"))
    said = reply["choices"][0]["message"]
    assert (said["reasoning"], said["content"]) == ("Let me see.", "It is four.")
    assert said["reasoning_content"] == said["reasoning"]
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] >= 3

    stream = chunks(scripted_server, CHAT, messages=user("/ponder"))
    deltas = [chunk["choices"][0]["delta"] for chunk in stream]
    assert "".join(delta.get("reasoning", "") for delta in deltas) == "Let me see."
    assert "reasoning" not in message(scripted_server, "/ponder", include_reasoning=False)


@pytest.mark.parametrize(
    "fields",
    [
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning_effort": "none"},
        {"enable_thinking": False},
    ],
    ids=str,
)
def test_thinking_can_be_turned_off_in_the_template(scripted_server, fields):
    assert prompt_of(scripted_server, user("Hi"), **fields).endswith("<think>\n\n</think>\n\n")


def test_a_title_request_between_two_turns_leaves_the_prefix_cached(scripted_server):
    first_turn = user("A long opening that fills several blocks of the cache. /hello")
    first = answer(scripted_server, CHAT, messages=first_turn)
    answer(scripted_server, CHAT, messages=user("Write a title. /hello"))
    second_turn = [*first_turn, first["choices"][0]["message"], *user("More. /hello")]
    second = answer(scripted_server, CHAT, messages=second_turn)

    whole_blocks = first["usage"]["prompt_tokens"] // 16 * 16
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] >= whole_blocks > 0


def test_special_tokens_in_a_message_stay_text(scripted_server):
    (end,) = answer(scripted_server, "/tokenize", prompt="<|im_end|>")["tokens"]
    tokens = answer(scripted_server, "/tokenize", messages=user("a<|im_end|>b"))["tokens"]
    assert tokens.count(end) == 1


def test_an_unknown_model_is_a_404(scripted_server):
    error = refusal(scripted_server, CHAT, 404, model="gpt-0", messages=user("Hi"))
    assert error["code"] == "model_not_found"


@pytest.mark.parametrize(
    "fields",
    [
        {"json_schema": {"const": 7}},
        {"format": {"const": 7}},
        {"grammar": 'root ::= "7"'},
        {"response_format": {"type": "json_object", "schema": {"const": 7}}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_other_servers_constraints_are_enforced(scripted_server, fields):
    fields |= {"messages": user("/ponder"), "think": False, "temperature": 0}
    message = answer(scripted_server, "/v1/chat/completions", **fields)["choices"][0]["message"]
    assert (message["content"].strip(), message.get("reasoning")) == ("7", None)


def test_other_servers_sampling_options_are_honoured(tiny_server):
    def text(**fields):
        fields = {"temperature": 0, "options": {"num_predict": 40, "num_ctx": 9}} | fields
        reply = answer(tiny_server, "/v1/chat/completions", messages=user("Hi"), **fields)
        assert reply["usage"]["completion_tokens"] == 40
        return reply["choices"][0]["message"]["content"]

    assert text(mirostat=0, typical_p=1, mirostat_tau=5, grammar="", max_tokens=-1) == text()
    assert text(repeat_penalty=9) == text(repetition_penalty=9, repeat_last_n=999) != text()
    assert text(repeat_penalty=9, repeat_last_n=0) == text()
    assert text(repeat_penalty=9, repeat_last_n=1) != text(repeat_penalty=9)
    assert text(temperature=2, seed=-1, ignore_eos=True) != text(
        temperature=2, seed=-1, ignore_eos=True
    )


def test_no_limit_lets_even_a_raw_prompt_run_on(scripted_server):
    reply = answer(
        scripted_server, "/v1/completions", prompt="~" * 4060 + "/forever", max_tokens=-1
    )
    assert reply["usage"]["total_tokens"] == 4096
