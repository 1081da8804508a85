import json

import jsonschema
import pytest

from tests.support.wire import CHAT_TOOLS, WEATHER, answer, chunks, refusal, user

CHAT = "/v1/chat/completions"


def choice(server, text, **fields):
    # Forced off its script, the model would otherwise think for ever.
    usual = {"tools": CHAT_TOOLS, "temperature": 0, "max_tokens": 100, "reasoning_effort": "none"}
    return answer(server, CHAT, messages=user(text), **usual | fields)["choices"][0]


def names(choice):
    return [call["function"]["name"] for call in choice["message"].get("tool_calls", [])]


def test_the_sdk_reads_parallel_calls_plain_and_streamed(scripted):
    request = {"model": "scripted", "messages": user("/both"), "tools": CHAT_TOOLS}
    plain = scripted.chat.completions.create(**request)
    with scripted.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()

    for reply in (plain, streamed):
        said = reply.choices[0].message
        calls = [(call.function.name, call.function.arguments) for call in said.tool_calls]
        assert calls == [("weather", '{"city": "Oslo"}'), ("clock", "{}")]
        assert said.tool_calls[0].id != said.tool_calls[1].id
        assert (said.content, reply.choices[0].finish_reason) == ("Checking.", "tool_calls")


def test_only_a_calls_first_delta_has_its_id_type_and_name(scripted_server):
    stream = chunks(scripted_server, CHAT, messages=user("/weather"), tools=CHAT_TOOLS)
    deltas = [chunk["choices"][0]["delta"] for chunk in stream]
    first, *rest = [call for delta in deltas for call in delta.get("tool_calls", [])]

    assert (first["index"], first["type"], first["function"]["name"]) == (0, "function", "weather")
    assert first["id"]
    assert rest
    for call in rest:
        assert call == {"index": 0, "function": {"arguments": call["function"]["arguments"]}}
    arguments = "".join(call["function"]["arguments"] for call in [first, *rest])
    assert json.loads(arguments) == {"city": "Oslo"}


def test_a_reply_that_only_calls_has_null_content(scripted_server):
    assert choice(scripted_server, "/weather")["message"]["content"] is None


def test_a_call_that_a_stop_string_cuts_short_is_not_reported_as_made(scripted_server):
    assert choice(scripted_server, "/weather")["finish_reason"] == "tool_calls"
    assert choice(scripted_server, "/weather", stop="Oslo")["finish_reason"] == "stop"


def test_tool_choice_is_enforced_against_the_models_will(scripted_server):
    clock = {"type": "function", "function": {"name": "clock"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [clock]}}
    one = {"parallel_tool_calls": False}

    assert names(choice(scripted_server, "/hello")) == []
    assert names(choice(scripted_server, "/weather", tool_choice="none")) == []
    assert names(choice(scripted_server, "/hello", tool_choice="required", **one))
    assert names(choice(scripted_server, "/weather", tool_choice=clock)) == ["clock"]
    assert names(choice(scripted_server, "/weather", tool_choice=allowed, **one)) == ["clock"]
    assert names(choice(scripted_server, "/both", **one)) == ["weather"]


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": "required"},
        {"tool_choice": "sometimes", "tools": CHAT_TOOLS},
        {"tool_choice": {"type": "function", "function": {"name": "gone"}}, "tools": CHAT_TOOLS},
        {
            "tool_choice": {
                "type": "allowed_tools",
                "allowed_tools": {"tools": [{"function": {"name": "gone"}}]},
            },
            "tools": CHAT_TOOLS,
        },
    ],
)
def test_a_tool_choice_that_cannot_be_met_is_refused(scripted_server, fields):
    assert refusal(scripted_server, CHAT, messages=user("Hi"), **fields)["param"] == "tool_choice"


def test_a_call_is_accepted_back_however_it_was_cut(scripted_server):
    for max_tokens in range(1, 7):
        said = choice(scripted_server, "/weather", max_tokens=max_tokens)["message"]
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": "17"}
            for call in said.get("tool_calls", [])
        ]
        messages = [*user("Hi"), said, *results, *user("/hello")]
        reply = answer(scripted_server, CHAT, messages=messages, tools=CHAT_TOOLS)
        assert reply["choices"][0]["message"]["content"] == "Hello there."
    assert results


def test_a_call_that_is_cut_short_ends_for_length(scripted_server):
    cut = choice(scripted_server, "/both", max_tokens=4)
    assert (names(cut), cut["finish_reason"]) == (["weather"], "length")


def test_strict_json_ends_though_the_model_wants_only_whitespace(scripted_server):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    asked = {"type": "json_schema", "json_schema": {"name": "s", "strict": True, "schema": schema}}
    reply = choice(scripted_server, "/blanks", tools=[], response_format=asked)
    assert reply["finish_reason"] == "stop"
    jsonschema.validate(json.loads(reply["message"]["content"]), schema)


def test_json_object_starts_an_object(scripted_server):
    reply = choice(scripted_server, "/hello", tools=[], response_format={"type": "json_object"})
    assert reply["message"]["content"].lstrip().startswith("{")


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"regex": "ye[s]"}},
        {"guided_choice": ["yes"]},
        {"guided_grammar": 'root ::= "yes"'},
    ],
    ids=str,
)
def test_vllms_constraints_hold(scripted_server, fields):
    assert choice(scripted_server, "/hello", tools=[], **fields)["message"]["content"] == "yes"


def test_a_schema_that_cannot_be_enforced_is_refused_with_the_reason(scripted_server):
    schema = {"type": "array", "uniqueItems": True, "minItems": 2}
    asked = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    error = refusal(scripted_server, CHAT, messages=user("Hi"), response_format=asked)
    assert error["param"] == "response_format"
    assert "uniqueItems" in error["message"]


def test_the_older_functions_are_answered_in_their_own_shape(scripted):
    fields = {"model": "scripted", "functions": [WEATHER], "messages": user("/weather")}
    [choice] = scripted.chat.completions.create(**fields, function_call={"name": "weather"}).choices
    call = choice.message.function_call
    assert (choice.finish_reason, call.name, choice.message.tool_calls) == (
        "function_call",
        "weather",
        None,
    )
    deltas = [
        c.choices[0].delta.function_call
        for c in scripted.chat.completions.create(**fields, stream=True)
    ]
    assert (
        "".join(delta.arguments for delta in deltas if delta)
        == call.arguments
        == '{"city": "Oslo"}'
    )

    fields["messages"] += [
        choice.message,
        {"role": "function", "name": "weather", "content": "/hello"},
    ]
    assert scripted.chat.completions.create(**fields).choices[0].message.content == "Hello there."


def test_a_custom_tool_gets_free_text_beside_a_hosted_one(scripted, scripted_server):
    tools = [{"type": "custom", "custom": {"name": "patch"}}, {"type": "web_search"}]
    fields = {"model": "scripted", "tools": tools, "messages": user("/patch")}
    message = scripted.chat.completions.create(**fields).choices[0].message
    [call] = message.tool_calls
    deltas = [
        c["choices"][0]["delta"] for c in chunks(scripted_server, "/v1/chat/completions", **fields)
    ]
    pieces = [each["custom"]["input"] for delta in deltas for each in delta.get("tool_calls", [])]
    assert "".join(pieces) == call.custom.input == '+ "é"\n'

    fields["messages"] += [message, {"role": "tool", "tool_call_id": call.id, "content": "/hello"}]
    assert scripted.chat.completions.create(**fields).choices[0].message.content == "Hello there."
