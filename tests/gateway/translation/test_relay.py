"""Streams as such: what they carry, and how they wait and fail."""

import json
from contextlib import contextmanager

import anthropic
import openai
import pytest
from openai.types.responses import ResponseInProgressEvent

from despina_gateway.api.messages.reply import MessageTranslation
from despina_gateway.api.responses.reply import ResponseTranslation
from despina_gateway.routing.failover import RoutedGeneration
from tests.support.gateway import gateway_client
from tests.support.server import wait_for
from tests.support.wire import answer, chunks, frames, refusal, sent, user

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
#: On `pieces_server` this outlasts `SOON` many times over, unless it is cancelled.
ENDLESS = {"prompt": "the", "max_tokens": 65000, "ignore_eos": True, "force_disable_sp_run": True}
SOON = 10
KEEP_ALIVES = {"/v1/messages": "ping", "/v1/responses": "response.in_progress"}


def texts(server, prompt, **fields):
    stream = chunks(server, COMPLETIONS, prompt=prompt, **fields)
    return [chunk["choices"][0]["text"] for chunk in stream]


def kinds(events):
    return [event["type"] for event in events if event["type"] not in KEEP_ALIVES.values()]


def wait_for_depth(server, depth):
    wait_for(lambda: server.get("/v1/status")[1]["queue_depth"] == depth, SOON)


@contextmanager
def occupied(server):
    with sent(server, COMPLETIONS, ENDLESS):
        wait_for_depth(server, 1)
        yield
    wait_for_depth(server, 0)


def test_a_stop_matches_across_tokens_and_only_what_could_be_one_is_held_back(scripted_server):
    stops = [*(f"never {number}" for number in range(8)), "6 7 8"]
    plain = answer(scripted_server, COMPLETIONS, prompt="/count", stop=stops)["choices"][0]
    assert (plain["text"], plain["finish_reason"], plain["stop_reason"]) == (" 5 ", "stop", "6 7 8")
    assert texts(scripted_server, "/count", stop=stops) == [" 5 ", ""]
    assert texts(scripted_server, "/count", stop="6 6") == [" 5 ", "6 7 8", " 9", ""]


def test_a_stop_matches_a_special_token_that_the_text_leaves_out(scripted_server):
    request = {"prompt": "/hello", "stop": "<|im_end|>", "ignore_eos": True}
    reply = answer(scripted_server, COMPLETIONS, **request)["choices"][0]
    assert (reply["text"], reply["stop_reason"]) == ("Hello there.", "<|im_end|>")


def test_a_character_split_across_tokens_arrives_whole_or_not_at_all(scripted_server):
    assert texts(scripted_server, "/emoji") == ["A ", "🙂", "!", ""]
    assert texts(scripted_server, "/emoji", max_tokens=2) == ["A ", ""]


def test_unicode_line_separators_do_not_break_a_frame(scripted_server):
    assert "".join(texts(scripted_server, "/separators")) == "one\u2028two\x85three"


def test_sentencepiece_spaces_survive_the_first_one_too(pieces_server):
    _, word = answer(pieces_server, "/tokenize", prompt="word")["tokens"]
    pieces = texts(pieces_server, "the", allowed_token_ids=[word], max_tokens=3)
    assert "".join(pieces) == " word word word"


def test_each_choice_starts_with_the_role_and_ends_once(scripted_server):
    stream = chunks(scripted_server, CHAT, messages=user("/hello"), n=2)
    assert len({chunk["id"] for chunk in stream}) == 1
    for index in (0, 1):
        own = [
            choice for chunk in stream for choice in chunk["choices"] if choice["index"] == index
        ]
        blanks = [None] * (len(own) - 1)
        assert [choice["delta"].get("role") for choice in own] == ["assistant", *blanks]
        assert [choice["finish_reason"] for choice in own] == [*blanks, "stop"]


def test_usage_is_one_last_chunk_and_only_when_asked_for(scripted_server):
    def stream(**options):
        return chunks(scripted_server, CHAT, messages=user("/hello"), stream_options=options)

    assert all(chunk["choices"] and "usage" not in chunk for chunk in stream())
    *others, last = stream(include_usage=True)
    assert all(chunk["choices"] and "usage" not in chunk for chunk in others)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 4)
    running = stream(continuous_usage_stats=True)
    assert [chunk["usage"]["completion_tokens"] for chunk in running] == [1, 2, 3, 4]


def test_a_stream_can_carry_the_whole_text_so_far(scripted_server):
    whole = {"return_incremental": False, "max_tokens": 2}
    assert texts(scripted_server, "/count", **whole) == [" 5 ", " 5 6"]
    assert texts(scripted_server, "/count", echo=True, **whole) == ["/count 5 ", "/count 5 6"]
    plain = answer(scripted_server, COMPLETIONS, prompt="/count", **whole)
    assert plain["choices"][0]["text"] == " 5 6"


def test_is_streaming_is_another_name_for_stream(scripted_server):
    assert texts(scripted_server, "/emoji", stream=None, is_streaming=True)[0] == "A "


def test_a_bad_streamed_request_gets_a_real_status_and_its_siblings_stop(pieces_server):
    request = ENDLESS | {"prompt": [[5], [10**6]], "stream": True}
    assert "1000000" in refusal(pieces_server, COMPLETIONS, **request)["message"]
    wait_for_depth(pieces_server, 0)


async def test_prompts_that_a_rollout_divides_all_start_again(gateway, monkeypatch):
    versions = ["old", "new", "new", "new"]
    async with gateway() as client:
        alone = await client.text(prompt="Hi")
        monkeypatch.setattr(RoutedGeneration, "version", property(lambda _: versions.pop(0)))
        reply = await client.complete(prompt=["Hi", "Hi"])

    assert [choice["text"] for choice in reply["choices"]] == [alone, alone]
    assert not versions


def test_a_failure_in_a_stream_is_an_error_frame_and_no_finish(pieces_server):
    *stream, failure, done = frames(pieces_server, COMPLETIONS, timeout_ms=500, **ENDLESS)
    assert (failure["error"]["code"], done) == ("timeout", "[DONE]")
    assert {chunk["choices"][0]["finish_reason"] for chunk in stream} == {None}
    assert refusal(pieces_server, COMPLETIONS, 504, timeout_ms=50, **ENDLESS)["code"] == "timeout"


def test_every_api_tells_of_a_failure_in_its_own_way(pieces_server):
    late = {"timeout_ms": 300}
    client = openai.OpenAI(base_url=f"{pieces_server.url}/v1", api_key="unused", max_retries=0)
    with client, occupied(pieces_server):
        message = frames(pieces_server, "/v1/messages", messages=user("Hi"), max_tokens=1, **late)
        response = frames(pieces_server, "/v1/responses", input="Hi", **late)
        stream = client.chat.completions.create(
            model="pieces", messages=user("Hi"), stream=True, extra_body=late
        )
        with pytest.raises(openai.APIError, match="timeout_ms"):
            list(stream)

    assert kinds(message) == ["message_start", "error"]
    assert message[-1]["error"]["type"] == "timeout_error"
    assert kinds(response) == ["response.created", "error", "response.failed"]
    assert response[-1]["response"]["status"] == "failed"


def test_comments_keep_a_waiting_stream_alive_and_leaving_the_queue_ends_it(pieces_server):
    with occupied(pieces_server):
        with sent(pieces_server, COMPLETIONS, {"prompt": "the", "stream": True}) as connection:
            response = connection.getresponse()
            assert [response.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
            wait_for_depth(pieces_server, 2)
            response.close()
        wait_for_depth(pieces_server, 1)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/messages", {"messages": user("Hi"), "max_tokens": 1}),
        ("/v1/responses", {"input": "Hi"}),
    ],
)
def test_events_keep_claude_code_and_codex_waiting(pieces_server, path, body):
    with occupied(pieces_server), sent(pieces_server, path, body | {"stream": True}) as connection:
        response = connection.getresponse()
        lines = [response.readline().decode() for _ in range(12)]
        response.close()
    assert lines[6::3] == [f"event: {KEEP_ALIVES[path]}\n"] * 2


async def test_a_silence_amid_a_response_repeats_all_that_was_said(scripted_server, monkeypatch):
    feed = ResponseTranslation.feed
    monkeypatch.setattr(ResponseTranslation, "feed", lambda *a: (feed(*a), a[0].fill_silence()))
    async with gateway_client(scripted_server.grpc_address) as client:
        reply = await client.send("POST", "/v1/responses", json={"input": "/hello", "stream": True})
        lines = (await reply.text()).splitlines()

    said, num_checked = "", 0
    for event in (json.loads(line[6:]) for line in lines if line.startswith("data: ")):
        said += event.get("delta", "")
        if said and event["type"] == "response.in_progress":
            [item] = ResponseInProgressEvent.model_validate(event).response.output
            assert item.content[0].text == said
            num_checked += 1
    assert said == "Hello there." and num_checked > 1


async def test_the_sdk_reads_a_message_with_long_silences_as_any_other(
    scripted_server, scripted_anthropic, monkeypatch
):
    feed = MessageTranslation.feed
    monkeypatch.setattr(MessageTranslation, "feed", lambda *a: (a[0].fill_silence(), feed(*a)))
    monkeypatch.setattr("despina_gateway.api.messages.reply.PINGS_SECONDS", 0)
    body = {"model": "scripted", "messages": user("So " * 50 + "/ponder"), "max_tokens": 99}
    *_, plain = (scripted_anthropic.messages.create(**body) for _ in range(2))
    async with (
        gateway_client(scripted_server.grpc_address) as client,
        anthropic.AsyncAnthropic(base_url=str(client.url), api_key="unused") as sdk,
        sdk.messages.stream(**body) as stream,
    ):
        events = [event.type async for event in stream]
        message = await stream.get_final_message()

    assert events[:2] == ["message_start", "message_delta"]
    assert message.usage == plain.usage and plain.usage.cache_read_input_tokens
    said = [(each.content[0].thinking, each.content[1].text) for each in (message, plain)]
    assert said == [("Let me see.", "It is four.")] * 2 and message.stop_reason == "end_turn"


def test_a_waiting_agent_gets_empty_chunks_and_the_role_once(pieces_server):
    tools = [{"type": "function", "function": {"name": "look"}}]
    client = openai.OpenAI(base_url=f"{pieces_server.url}/v1", api_key="unused", max_retries=0)
    with client:
        with occupied(pieces_server):
            stream = client.chat.completions.create(
                model="pieces", messages=user("Hi"), tools=tools, max_tokens=1, stream=True
            )
            first, second = (next(stream).choices[0].delta for _ in range(2))
        rest = [chunk.choices[0] for chunk in stream]

    assert (first.role, first.content, second.role, second.content) == ("assistant", "", None, None)
    assert not any(each.delta.role for each in rest) and rest[-1].finish_reason == "length"


def test_a_client_that_stops_sending_is_refused(pieces_server):
    with sent(pieces_server, COMPLETIONS, b"{", {"Content-Length": "99"}) as connection:
        response = connection.getresponse()
        assert response.status == 400
        assert "stopped arriving" in json.load(response)["error"]["message"]
