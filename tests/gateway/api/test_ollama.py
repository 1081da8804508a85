"""Ollama's routes, through the `ollama` package and as other clients send them."""

import base64
import io
import json
import math
from itertools import islice

import ollama
import pytest
from PIL import Image

from despina.protocol.limits import MAX_TOKEN_LIST
from despina_gateway.api.ollama.request import OllamaChatRequest
from tests.support.encoders import MINILM
from tests.support.wire import CHAT_TOOLS, answer, refusal, sent, user

GREEDY = {"temperature": 0, "num_predict": 6}


@pytest.fixture(scope="module")
def client(scripted_server):
    with ollama.Client(scripted_server.url) as client:
        yield client


def prompt_ids(server, messages, **fields):
    return answer(server, "/tokenize", messages=messages, **fields)["tokens"]


def test_a_chat_is_the_same_whole_and_streamed(client, scripted_server):
    whole = client.chat("scripted:latest", user("/ponder"), logprobs=True, top_logprobs=2)
    *parts, last = client.chat("scripted", user("/ponder"), stream=True, logprobs=True)
    assert (whole.message.thinking, whole.message.content) == ("Let me see.", "It is four.")
    assert "".join(part.message.thinking or "" for part in parts) == "Let me see."
    assert "".join(part.message.content for part in parts) == "It is four."
    assert (whole.model, last.model, last.message.content) == ("scripted:latest", "scripted", "")
    assert not any(part.done for part in parts)
    tokens = [each.token for part in parts for each in part.logprobs]
    assert tokens == [each.token for each in whole.logprobs]
    assert {len(each.top_logprobs) for each in whole.logprobs} == {2}
    for end in (whole, last):
        assert (end.done, end.done_reason, end.eval_count) == (True, "stop", len(tokens))
        assert end.prompt_eval_count == len(prompt_ids(scripted_server, user("/ponder")))
        assert 0 < end.prompt_eval_duration + end.eval_duration < end.total_duration


def test_options_think_and_format_shape_the_reply(client, scripted_server):
    cut = client.chat("scripted", user("/forever"), options={"num_predict": 3})
    assert (cut.message.content, cut.done_reason) == ("tick tocktick", "length")
    assert client.generate("scripted", "/count", options={"stop": ["7"]}).response == " 5 6 "
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    schema["additionalProperties"] = False
    formed = client.chat("scripted", user("/hello"), format=schema, think=False)
    assert json.loads(formed.message.content) == {"a": 1}
    off = {"enable_thinking": False}
    expected = prompt_ids(scripted_server, user("/hello"), chat_template_kwargs=off)
    assert client.generate("scripted", "/hello", think=False).context[: len(expected)] == expected


@pytest.mark.parametrize("stream", [False, True])
def test_tool_calls_come_whole_and_their_results_go_back(client, stream):
    def weather(city: str) -> str:
        """Tells the weather."""

    reply = client.chat("scripted", user("/both"), tools=[weather, CHAT_TOOLS[1]], stream=stream)
    parts = list(reply) if stream else [reply]
    (message,) = [part.message for part in parts if part.message.tool_calls]
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls]
    assert calls == [("weather", {"city": "Oslo"}), ("clock", {})]
    assert parts[-1].done_reason == "stop"
    result = {"role": "tool", "tool_name": "weather", "content": "/hello"}
    after = client.chat("scripted", [*user("/both"), message, result], tools=CHAT_TOOLS)
    assert after.message.content == "Hello there."


def test_results_are_paired_with_calls_by_id_then_name_then_order():
    calls = [{"function": {"name": name, "arguments": {}}} for name in "abbc"]
    calls[3]["id"] = "mine"
    results = [{"tool_call_id": "mine"}, {"tool_name": "b"}, {}, {"tool_name": "b"}]
    turns = [{"role": "Assistant", "tool_calls": calls}, *({"role": "tool"} | r for r in results)]
    asked, *answers = OllamaChatRequest(messages=turns).call().messages
    ids = [call.id for call in asked.tool_calls]
    assert [ids.index(message.tool_call_id) for message in answers] == [3, 1, 0, 2]


def test_a_last_message_of_the_assistant_is_continued(client):
    opened = [*user("/count"), {"role": "assistant", "content": " 5 6"}]
    assert client.chat("scripted", opened).message.content == " 7 8 9"


def test_a_long_conversation_loses_its_oldest_turns(client, scripted_server):
    turn = [*user("~" * 1000), {"role": "assistant", "content": "Yes."}]
    messages = [*turn * 6, *user("/hello")]
    reply = client.chat("scripted", messages, options={"num_ctx": 2048})
    assert (reply.message.content, 3000 < reply.prompt_eval_count < 4096) == ("Hello there.", True)
    assert "4096" in refusal(scripted_server, "/api/chat", messages=messages, truncate=False)


def test_a_cut_keeps_every_system_message_and_is_logged(client, scripted_server):
    turn = [*user("~" * 3000), {"role": "assistant", "content": "Yes."}]
    early, late = ({"role": "system", "content": text} for text in ("Be brief.", "Be kind."))
    reply = client.chat("scripted", [early, *turn, late, *turn, *turn, *user("/hello")])
    kept = prompt_ids(scripted_server, [early, late, *turn, *user("/hello")])
    assert reply.prompt_eval_count == len(kept)
    assert "its oldest 4 messages are left out" in scripted_server.log


def test_nothing_is_cut_if_the_context_that_was_asked_for_cannot_be_had(scripted_server):
    messages = [*user("~" * 5000), {"role": "assistant", "content": "Yes."}, *user("/hello")]
    for path, body in [
        ("/api/chat", {"messages": messages}),
        ("/api/generate", {"prompt": "/hello", "context": [6] * 5000}),
    ]:
        error = refusal(scripted_server, path, options={"num_ctx": 32768}, **body)
        assert "'num_ctx' of 32768 cannot be had" in error


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        ("/api/generate", "messages", user("a")),
        ("/api/chat", "prompt", "a"),
        ("/api/embed", "prompt", "a"),
        ("/api/embeddings", "input", "a"),
    ],
)
def test_another_routes_input_is_not_taken_for_a_load(scripted_server, path, field, value):
    assert f"'{field}'" in refusal(scripted_server, path, **{field: value})


def test_a_chat_is_read_as_ollama_reads_it():
    jpeg, mp3, wav = "/9j/4AAQ", "//uQZAAA", "UklGRiQAAABXQVZFZm10"
    images = ["data:image/png;base64,AAAA", jpeg, mp3, wav]
    turn = {"role": "user", "content": "Hi", "images": images}
    body = {"messages": [turn], "system": "Be brief.", "options": {"repeat_penalty": 1.2}}
    call = OllamaChatRequest.model_validate(body).call()
    assert (call.messages[0].content, call.options.repeat_last_n) == ("Be brief.", 64)
    assert call.all_images[0].url == "data:image/png;base64,AAAA"
    assert [each.kind for each in call.all_images] == ["image", "image", "audio", "audio"]


def test_a_long_context_loses_its_oldest_tokens_but_the_first(client, scripted_server):
    context, question = (
        [6] * 4 + [7] * 3000 + [8] * 3000,
        prompt_ids(scripted_server, user("/hello")),
    )
    reply = client.generate("scripted", "/hello", context=context, options={"num_predict": 1500})
    kept = [6] * 4 + [8] * (4096 - 1500 - 4 - len(question))
    assert (reply.response, reply.context[: -reply.eval_count]) == ("Hello there.", kept + question)
    options = {"num_predict": 1500, "num_keep": 2}
    reply = client.generate("scripted", "/hello", context=context, options=options)
    assert reply.context[:3] == [6, 6, 8]
    uncut = {"prompt": "/hello", "context": [6] * MAX_TOKEN_LIST, "truncate": False}
    assert "4096" in refusal(scripted_server, "/api/generate", **uncut)


def test_generate_uses_the_chat_template_unless_told_not_to(client, scripted_server):
    messages = [{"role": "system", "content": "Be brief."}, *user("/hello")]
    first = client.generate("scripted", "/hello", system="Be brief.")
    assert first.response == "Hello there."
    assert first.context[: -first.eval_count] == prompt_ids(scripted_server, messages)
    *_, second = client.generate("scripted", "/count", context=first.context, stream=True)
    expected = first.context + prompt_ids(scripted_server, user("/count"))
    assert second.context[: -second.eval_count] == expected
    third = client.generate("scripted", "/ponder", context=first.context, think=True)
    assert (third.thinking, third.response) == ("Let me see.", "It is four.")
    for fields in ({"raw": True}, {"template": "{{ .Prompt }}"}):
        assert client.generate("scripted", "a/hello", **fields).prompt_eval_count == 2
    filled = client.generate("scripted", "a/code", suffix="b")
    assert (filled.prompt_eval_count, filled.response[:3], filled.context) == (6, "one", None)


def test_a_raw_prompt_has_no_length_limit(client):
    assert (
        len(list(islice(client.generate("scripted", "/forever", raw=True, stream=True), 30))) == 30
    )


def test_an_image_gives_the_answer_that_it_gives_in_a_chat_completion(vision_server):
    file = io.BytesIO()
    Image.new("RGB", (40, 30), "red").save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    expected = answer(vision_server, "/v1/chat/completions", messages=user(parts), **GREEDY)
    with ollama.Client(vision_server.url) as client:
        message = {"role": "user", "content": "What?", "images": [file.getvalue()]}
        chat = client.chat("seeing", [message], options=GREEDY)
        generated = client.generate("seeing", "What?", images=[file.getvalue()], options=GREEDY)
        assert "vision" in client.show("seeing").capabilities
    assert (
        chat.message.content == generated.response == expected["choices"][0]["message"]["content"]
    )
    assert chat.prompt_eval_count == expected["usage"]["prompt_tokens"]


def test_embeddings_are_those_of_openais_route(minilm_server):
    texts = ["A cat.", "Two dogs."]
    expected = [
        row["embedding"] for row in answer(minilm_server, "/v1/embeddings", input=texts)["data"]
    ]
    with ollama.Client(minilm_server.url) as client:
        assert client.embed(f"{MINILM}:latest", texts).embeddings == expected
        assert client.embeddings(MINILM, texts[0]).embedding == pytest.approx(expected[0], abs=1e-6)
        (short,) = client.embed(MINILM, "word " * 2000, dimensions=8).embeddings
        assert (len(short), math.hypot(*short)) == (8, pytest.approx(1))
        with pytest.raises(ollama.ResponseError, match="tokens"):
            client.embed(MINILM, "word " * 2000, truncate=False)
        for fields in ({"truncate": False}, {"options": {"num_ctx": 8192}}):
            error = refusal(minilm_server, "/api/embeddings", prompt="word " * 2000, **fields)
            assert "tokens" in error
        assert client.embed(MINILM, "").embeddings == []
        shown = client.show(MINILM)
    assert (shown.capabilities, shown.modelinfo["bert.embedding_length"]) == (["embedding"], 384)
    assert shown.details.parameter_size == "22.57M"  # The checkpoint's, less its unused pooler.


def test_an_editor_finds_the_model_and_what_it_can_do(client, scripted_server):
    assert scripted_server.request("HEAD", "/")[0] == 200
    version = scripted_server.get("/api/version")[1]["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)  # What VS Code asks for.
    (listed,), (loaded,) = client.list().models, client.ps().models
    assert (listed.model, loaded.name, loaded.context_length) == ("scripted:latest",) * 2 + (4096,)
    shown = answer(scripted_server, "/api/show", name=listed.model)
    assert shown["capabilities"] == ["completion", "tools", "thinking", "insert"]
    assert shown["model_info"]["general.architecture"] == "llama"
    assert (shown["model_info"]["llama.context_length"], shown["parameters"]) == (
        4096,
        "num_ctx 4096",
    )
    assert ".Suffix" in shown["template"]
    assert [step.status for step in client.pull("scripted", stream=True)] == ["success"]
    # VS Code then chats on OpenAI's route, under the listed name.
    answer(scripted_server, "/v1/chat/completions", model=listed.model, messages=user("/hello"))


@pytest.mark.parametrize(
    "fields",
    [
        {"keep_alive": "-1s", "options": {"num_ctx": 8192}, "tools": None, "think": None},
        {"keep_alive": -1, "options": {"num_predict": None, "stop": None}, "tools": []},
        {"keep_alive": 0, "format": "", "options": {"num_predict": -1, "top_k": 40.0, "seed": 0}},
        {"options": {"mirostat": 2, "penalize_newline": False, "num_gpu": 1, "use_mmap": True}},
        {
            "tools": [
                {"function": {"name": "f", "parameters": {"type": "object", "properties": None}}}
            ]
        },
    ],
)
def test_what_clients_send_beside_a_chat_does_no_harm(scripted_server, fields):
    messages = [{"role": "user", "content": "/hello", "images": None}]
    reply = answer(scripted_server, "/api/chat", messages=messages, stream=False, **fields)
    assert reply["message"] == {"role": "assistant", "content": "Hello there."}


def test_an_empty_prompt_loads_or_unloads(tiny_server):
    with ollama.Client(tiny_server.url) as client:
        assert client.generate("tiny", keep_alive="0s").done_reason == "unload"
        assert client.show("tiny").capabilities == ["completion", "tools"]
        assert (client.ps().models, len(client.list().models)) == ([], 1)
        assert [part.done_reason for part in client.chat("tiny", stream=True)] == ["load"]
        assert len(client.ps().models) == 1


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (
            "/api/chat",
            {"model": "llama3", "messages": user("a")},
            404,
            "This server has 'scripted'",
        ),
        ("/api/pull", {"model": "llama3"}, 403, "--enable-admin-endpoints"),
        ("/api/chat", {"messages": [{"role": "user", "images": ["AAAA"]}]}, 400, "only text"),
        ("/api/chat", {"messages": user("a"), "options": {"typical_p": 0.5}}, 400, "typical_p"),
        ("/api/chat", {"keep_alive": 0}, 403, "--enable-admin-endpoints"),
        ("/api/generate", {"prompt": "a", "template": "{{ .System }}"}, 400, "'template'"),
        ("/api/generate", {"prompt": "a", "raw": True, "system": "b"}, 400, "'raw'"),
        ("/api/generate", {"prompt": "a", "context": [10**6]}, 400, "token id"),
        ("/api/embed", {"input": "a"}, 400, "embedding model"),
        ("/api/create", {}, 404, "no route"),
    ],
)
def test_a_refusal_is_one_string(scripted_server, path, body, status, words):
    error = refusal(scripted_server, path, status, **body)
    assert isinstance(error, str) and words in error


def test_a_stream_is_the_default_and_its_silence_and_failure_are_json_lines(pieces_server):
    body = {"prompt": "a b " * 10_000, "timeout_ms": 1000, "ignore_eos": True}
    with sent(pieces_server, "/llm/api/generate", body) as connection:
        response = connection.getresponse()
        first, *_, last = map(json.loads, response.read().splitlines())
    assert response.headers.get_content_type() == "application/x-ndjson"
    assert (first["response"], first["done"]) == ("", False)
    assert "timeout_ms" in last["error"]
