from functools import partial
from itertools import groupby

import openai
import pydantic
import pytest

from tests.support.wire import CHAT_TOOLS, CLOCK, WEATHER, answer, refusal, user

TOOLS = [{"type": "function", **function} for function in (WEATHER, CLOCK)]


@pytest.fixture
def create(scripted):
    return partial(scripted.responses.create, model="scripted", temperature=0)


def count(server, messages, **fields):
    return answer(server, "/tokenize", messages=messages, **fields)["count"]


def test_a_response_is_stored_until_it_is_deleted(scripted, create):
    response = create(input="/hello", metadata={"run": "1"})
    assert (response.status, response.output_text) == ("completed", "Hello there.")
    assert (response.usage.output_tokens, response.metadata) == (4, {"run": "1"})
    assert scripted.responses.retrieve(response.id) == response

    scripted.responses.delete(response.id)
    for use in (scripted.responses.retrieve, scripted.responses.delete):
        with pytest.raises(openai.NotFoundError):
            use(response.id)


def test_an_unstored_response_cannot_be_continued(create):
    response = create(input="/hello", store=False)
    with pytest.raises(openai.NotFoundError) as caught:
        create(input="More", previous_response_id=response.id)
    assert caught.value.param == "previous_response_id"


def test_a_truncated_response_is_incomplete(create):
    plain = create(input="/forever", max_output_tokens=2)
    last = list(create(input="/forever", max_output_tokens=2, stream=True))[-1]
    assert last.type == "response.incomplete"
    for response in (plain, last.response):
        assert response.status == response.output[0].status == "incomplete"
        assert response.incomplete_details.reason == "max_output_tokens"
        assert response.output_text == "tick tock"


def test_a_stream_has_every_event_in_order(create):
    events = list(create(input="/ponder", stream=True))

    def item(stem):
        middle = [f"{stem}.delta", f"{stem}.done", "content_part.done"]
        return ["output_item.added", "content_part.added", *middle, "output_item.done"]

    kinds = [kind.removeprefix("response.") for kind, _ in groupby(event.type for event in events)]
    items = item("reasoning_text") + item("output_text")
    assert kinds == ["created", "in_progress", *items, "completed"]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[0].response.output == []
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == events[-1].response.output_text == "It is four."
    assert events[-1].response.output[0].content[0].text == "Let me see."


def test_function_calls_are_items_plain_and_streamed(scripted, create):
    with scripted.responses.stream(model="scripted", input="/both", tools=TOOLS) as stream:
        kind = "response.function_call_arguments.delta"
        deltas = [event.delta for event in stream if event.type == kind]
        streamed = stream.get_final_response()

    assert "".join(deltas) == '{"city": "Oslo"}{}'
    for response in (create(input="/both", tools=TOOLS), streamed):
        assert response.output_text == "Checking."
        calls = [(call.name, call.arguments) for call in response.output[1:]]
        assert calls == [("weather", '{"city": "Oslo"}'), ("clock", "{}")]


def test_every_way_to_continue_gives_the_prompt_that_a_chat_would(scripted_server, create):
    first = create(input="/both", tools=TOOLS, instructions="For the first turn only.")
    calls = first.output[1:]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "/hello"}
        for call in calls
    ]
    chat_calls = [{"function": {"name": c.name, "arguments": c.arguments}} for c in calls]
    chat = [
        *user("/both"),
        {"role": "assistant", "content": "Checking.", "tool_calls": chat_calls},
        *({"role": "tool", "content": "/hello"} for _ in calls),
    ]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]

    for fields in (
        {"previous_response_id": first.id, "input": results},
        {"input": [*user("/both"), *first.output, *results]},
        {"input": [*user([{"type": "input_text", "text": "/both"}]), *references, *results]},
    ):
        second = create(tools=TOOLS, **fields)
        assert second.output_text == "Hello there."
        assert second.usage.input_tokens == count(scripted_server, chat, tools=CHAT_TOOLS)


def test_a_conversation_outlives_its_earlier_responses(scripted_server, scripted, create):
    first = create(input="/hello")
    second = create(input="/hello", previous_response_id=first.id)
    scripted.responses.delete(first.id)
    third = create(input="/hello", previous_response_id=second.id, instructions="Be brief.")

    turn = [*user("/hello"), {"role": "assistant", "content": "Hello there."}]
    chat = [{"role": "system", "content": "Be brief."}, *turn, *turn, *user("/hello")]
    assert third.usage.input_tokens == count(scripted_server, chat)


def test_tool_choice_is_enforced(create):
    clock = {"type": "function", "name": "clock"}
    for tool_choice in (clock, {"type": "allowed_tools", "mode": "required", "tools": [clock]}):
        response = create(
            input="/weather", tools=TOOLS, tool_choice=tool_choice, parallel_tool_calls=False
        )
        assert [item.name for item in response.output] == ["clock"]


def test_structured_output_is_parsed_by_the_sdk(scripted):
    class Verdict(pydantic.BaseModel):
        ok: bool

    response = scripted.responses.parse(
        model="scripted", input="/hello", text_format=Verdict, reasoning={"effort": "none"}
    )
    assert isinstance(response.output_parsed, Verdict)
    assert response.text.format.schema_["required"] == ["ok"]


def test_logprobs_cover_the_text(create):
    response = create(input="/emoji", include=["message.output_text.logprobs"], top_logprobs=2)
    tokens = response.output[0].content[0].logprobs
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == "A 🙂!"
    assert {len(token.top_logprobs) for token in tokens} == {2}


def test_a_silent_model_gives_an_empty_message(create):
    assert create(input="No cue.").output[0].content[0].text == ""


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [{"type": "compaction"}]}, "input.0"),
        ({"input": user([{"type": "input_file"}])}, "input.0.message.content"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"n": 2}, "n"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"return_timings": True}, "return_timings"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"truncation": "some"}, "truncation"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "nope"}}}}, "text"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(scripted_server, fields, param):
    assert refusal(scripted_server, "/v1/responses", **{"input": "Hi"} | fields)["param"] == param


def test_input_tokens_are_counted_as_they_are_charged(scripted, create):
    first = create(input="/hello")
    fields = {
        "input": "More",
        "instructions": "Be brief.",
        "tools": TOOLS,
        "previous_response_id": first.id,
    }
    counted = scripted.responses.input_tokens.count(model="scripted", **fields)
    assert counted.input_tokens == create(**fields).usage.input_tokens


def test_auto_truncation_drops_only_the_oldest_turns(create, scripted_server):
    system = [{"role": "system", "content": "Be brief."}]
    turns = [
        {"role": role, "content": "~" * 1000} for _ in range(3) for role in ("user", "assistant")
    ]
    items = [*system, *turns, *user("/hello")]
    with pytest.raises(openai.BadRequestError, match="context"):
        create(input=items, truncation="disabled")

    response = create(input=items, truncation="auto", max_output_tokens=1500)

    assert (response.output_text, response.truncation) == ("Hello there.", "auto")
    assert response.usage.input_tokens == count(scripted_server, system + items[-3:])
    with pytest.raises(openai.BadRequestError, match="context"):
        create(input="~" * 5000, truncation="auto")
