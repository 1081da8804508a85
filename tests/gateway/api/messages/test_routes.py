from functools import partial
from itertools import groupby

import anthropic
import pytest

from despina_gateway.api.messages.request import CountRequest
from tests.support.wire import CHAT_TOOLS, CLOCK, WEATHER, answer, user

TOOLS = [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in (WEATHER, CLOCK)]
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
PDF = {"type": "document", "source": {"type": "base64", "data": "JVBERi0xLjQ="}}
UNTHINKING = {"thinking": {"type": "disabled"}}
BASE = {"model": "scripted", "max_tokens": 100, "extra_body": {"temperature": 0}}


@pytest.fixture
def create(scripted_anthropic):
    return partial(scripted_anthropic.messages.create, **BASE)


@pytest.fixture(params=["plain", "streamed"])
def say(request, scripted_anthropic, create):
    def stream(**fields):
        with scripted_anthropic.messages.stream(**BASE | fields) as events:
            return events.get_final_message()

    call = create if request.param == "plain" else stream
    return lambda text, **fields: call(messages=user(text), **fields)


def test_each_ending_has_its_stop_reason(say):
    def ending(message):
        return message.content[0].text, message.stop_reason, message.stop_sequence

    assert ending(say("/hello")) == ("Hello there.", "end_turn", None)
    assert ending(say("/forever", max_tokens=2)) == ("tick tock", "max_tokens", None)
    assert ending(say("/count", stop_sequences=["6 7"])) == (" 5 ", "stop_sequence", "6 7")


def test_thinking_is_a_block_of_its_own(say):
    thinking, text = say("/ponder", thinking={"type": "adaptive"}).content
    assert (thinking.thinking, text.text) == ("Let me see.", "It is four.")
    omitted = say("/ponder", thinking={"type": "adaptive", "display": "omitted"})
    assert omitted.content[0].thinking == ""
    budgeted = say("/ponder", thinking={"type": "enabled", "budget_tokens": 2})
    assert 0 < len(budgeted.content[0].thinking) < len("Let me see.")


def test_tool_uses_are_blocks_with_parsed_input(say):
    message = say("/both", tools=TOOLS)
    text, *uses = message.content
    assert (text.text, message.stop_reason) == ("Checking.", "tool_use")
    assert [(use.name, use.input) for use in uses] == [("weather", {"city": "Oslo"}), ("clock", {})]


def test_a_tool_use_that_is_cut_short_has_what_was_finished(say):
    message = say("/both", tools=TOOLS, max_tokens=4)
    assert (message.content[-1].input, message.stop_reason) == ({}, "max_tokens")


def test_usage_sets_cached_tokens_apart(scripted_anthropic, say):
    text = "Enough words to fill more than one block of the cache. /hello"
    say(text)
    usage = say(text).usage
    counted = scripted_anthropic.messages.count_tokens(model="scripted", messages=user(text))
    assert usage.cache_read_input_tokens >= 16
    assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens
    assert usage.output_tokens == 4


def test_a_stream_has_every_event_in_order(create):
    events = create(messages=user("/ponder"), stream=True)
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    kinds = [kind for kind, _ in groupby(event.type for event in events)]
    assert kinds == ["message_start", *block, *block, "message_delta", "message_stop"]


def test_a_tool_round_trip_is_the_prompt_of_a_chat(scripted_server, scripted_anthropic, create):
    (use,) = create(messages=user("/weather"), tools=TOOLS).content
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "down", "is_error": True}
    request = {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            *user("/weather"),
            {"role": "assistant", "content": [use]},
            *user([result, {"type": "text", "text": "/hello"}]),
        ],
        "tools": TOOLS,
    }
    call = {"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    chat = [
        {"role": "system", "content": "Be brief."},
        *user("/weather"),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "Error: down"},
        *user("/hello"),
    ]
    expected = answer(scripted_server, "/tokenize", messages=chat, tools=CHAT_TOOLS)["count"]
    counted = scripted_anthropic.messages.count_tokens(model="scripted", **request)
    assert counted.input_tokens == expected
    assert create(**request).content[0].text == "Hello there."


def test_tool_choice_is_enforced(create):
    def kinds(text, **tool_choice):
        message = create(messages=user(text), tools=TOOLS, tool_choice=tool_choice, **UNTHINKING)
        return [getattr(block, "name", block.type) for block in message.content]

    assert kinds("/weather", type="tool", name="clock") == ["clock"]
    assert kinds("/weather", type="none") == ["text"]
    assert kinds("/hello", type="any", disable_parallel_tool_use=True) in (["clock"], ["weather"])
    assert kinds("/both", type="auto", disable_parallel_tool_use=True) == ["text", "weather"]


def test_a_last_assistant_turn_is_continued(scripted_server, scripted_anthropic):
    messages = [*user("Hi"), {"role": "assistant", "content": "Z"}]
    counted = scripted_anthropic.messages.count_tokens(model="scripted", messages=messages)
    opening = answer(scripted_server, "/tokenize", messages=user("Hi"))["count"]
    assert counted.input_tokens == opening + 1


def test_the_output_format_is_enforced(create):
    config = {"format": {"type": "json_schema", "schema": {"const": 42}}}
    message = create(messages=user("/hello"), output_config=config, **UNTHINKING)
    assert message.content[0].text.strip() == "42"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": user([{"type": "document", "source": {}}])}, "must bring its text"),
        ({"messages": user([PDF])}, "A PDF is damaged"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "hosted"),
        ({"container": "box"}, "runs no code"),
        ({"max_tokens": -3}, "max_tokens"),
    ],
)
def test_errors_have_anthropics_shape(create, fields, cause):
    with pytest.raises(anthropic.BadRequestError) as caught:
        create(**{"messages": user("Hi")} | fields)
    assert caught.value.body["type"] == "error"
    assert caught.value.body["error"]["type"] == "invalid_request_error"
    assert cause in caught.value.body["error"]["message"]


def prompt_of(**fields):
    request = CountRequest.model_validate({"messages": user("Hi")} | fields).call()
    return [tool.function.name for tool in request.options.tools], request.messages


def test_tools_that_the_client_runs_are_shown_and_hosted_ones_are_not(say):
    editor = {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"}
    tools = [SEARCH, *TOOLS, {"type": "bash_20250124", "name": "bash"}, editor]
    assert prompt_of(tools=tools)[0] == ["weather", "clock", "bash", editor["name"]]
    assert say("/weather", tools=tools).content[0].input == {"city": "Oslo"}


TEXT = {"type": "text", "text": "NEEDLE"}
DOCUMENT = {"type": "document", "source": {"type": "text", "data": "NEEDLE"}, "title": "T"}
FOUND = {"type": "web_search_result", "title": "NEEDLE", "url": "u", "encrypted_content": "OPAQUE"}


@pytest.mark.parametrize(
    "block",
    [
        DOCUMENT,
        {"type": "document", "source": {"type": "content", "content": [TEXT]}},
        {"type": "document", "source": {"type": "base64", "data": "TkVFRExF"}},
        {"type": "search_result", "source": "s", "title": "t", "content": [TEXT]},
        {"type": "tool_result", "tool_use_id": "1", "content": [DOCUMENT]},
        {
            "type": "tool_result",
            "tool_use_id": "1",
            "content": [{"type": "tool_reference", "tool_name": "NEEDLE"}],
        },
        {"type": "server_tool_use", "id": "OPAQUE", "name": "web_search", "input": {"q": "NEEDLE"}},
        {"type": "web_search_tool_result", "tool_use_id": "OPAQUE", "content": [FOUND]},
        {"type": "mcp_tool_result", "tool_use_id": "OPAQUE", "content": [TEXT]},
        {"type": "compaction", "content": "NEEDLE", "encrypted_content": "OPAQUE"},
    ],
    ids=lambda block: block["type"],
)
def test_a_block_that_has_a_meaning_as_text_is_rendered(block):
    [message] = prompt_of(messages=user([block]))[1]
    assert "NEEDLE" in message.content and "OPAQUE" not in message.content


def test_the_billing_line_spoils_no_cache_and_both_usages_say_so(create):
    def usages(nonce):
        lines = [f"x-anthropic-billing-header: cch={nonce};", "Be brief. " * 40]
        system = [{"type": "text", "text": line} for line in lines]
        start, *_, delta, _ = create(messages=user("/hello"), system=system, stream=True)
        return [
            (u.input_tokens, u.cache_read_input_tokens) for u in (start.message.usage, delta.usage)
        ]

    usages("a1")
    (fresh, cached), last = usages("b2")
    assert (fresh, cached) == last and fresh <= 32 and cached > 200


def test_the_end_of_the_context_is_told_in_anthropics_words(say, create, scripted_anthropic):
    def size(text):
        return scripted_anthropic.messages.count_tokens(
            model="scripted", messages=user(text)
        ).input_tokens

    text = "~" * (4090 - size("/forever")) + "/forever"
    assert say(text).stop_reason == "model_context_window_exceeded"
    assert say(text, max_tokens=6).stop_reason == "max_tokens"
    with pytest.raises(anthropic.BadRequestError) as caught:
        say("~" * 10 + text)
    message = caught.value.body["error"]["message"]
    assert message.startswith("prompt is too long: 4100 tokens > 4096 maximum")
    assert caught.value.request_id


def test_the_sdk_reads_the_model_list(scripted_anthropic):
    [model] = scripted_anthropic.models.list()
    assert (model.type, model.display_name) == (
        "model",
        "scripted",
    ) and model.created_at.year > 2024
