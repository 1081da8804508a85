"""Bad input gets a 4xx that names the field, and the server carries on."""

import gzip
import json

import pytest
from backports import zstd
from hypothesis import given, settings
from hypothesis import strategies as st

from despina.protocol.limits import MAX_REQUEST_BYTES
from despina.protocol.options import OPTION_NAMES
from despina_gateway.api.chat_completions import ChatRequest
from despina_gateway.api.completions import CompletionRequest
from despina_gateway.api.messages.request import MessagesRequest
from despina_gateway.api.responses.request import ResponseRequest
from tests.support.wire import answer, refusal, sent, user

CHAT = "/v1/chat/completions"
VALID = {
    CHAT: (ChatRequest, {"messages": user("/hello")}),
    "/v1/completions": (CompletionRequest, {"prompt": "/hello"}),
    "/v1/messages": (MessagesRequest, {"messages": user("/hello")}),
    "/v1/responses": (ResponseRequest, {"input": "/hello"}),
}

words = st.sampled_from(["type", "role", "content", "text", "function", "name", "user", "id"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=6,
)


def post(server, path, data, headers=None):
    with sent(server, path, data, headers) as connection:
        response = connection.getresponse()
        return response.status, json.load(response)


@pytest.mark.parametrize("path", [*VALID, "/v1/messages/count_tokens", "/tokenize", "/detokenize"])
def test_unusable_json_is_refused_on_every_route(scripted_server, path):
    for data, cause in [
        (b'{"messages": [', "line 1"),
        (b"[1]", "JSON object"),
        (b"\xff", "UTF-8"),
        (b"[" * 100_000, "nested"),
        (b'{"temperature": NaN}', "temperature"),
        (b'{"prompt": "\\ud800"}', "prompt"),
    ]:
        status, reply = post(scripted_server, path, data)
        assert (status, cause in reply["error"]["message"]) == (400, True), reply


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 10**9},
        {"max_tokens": -3},
        {"max_completion_tokens": 10**30},
        {"temperature": "NaN"},
        {"stop": ["a"] * 1000},
        {"logit_bias": {"999999": 1}},
        {"stop_token_ids": ["x"] * 500_000},
        {"messages": [{"role": "user", "content": "a"}] * 10_001},
        {"messages": [{"role": "wizard"}]},
        {"chat_template_kwargs": 7, "reasoning_effort": "low"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_an_absurd_value_is_refused_by_name(scripted_server, fields):
    error = refusal(scripted_server, CHAT, **{"messages": user("Hi")} | fields)
    assert error["param"].partition(".")[0] == next(iter(fields))
    assert len(error["message"]) < 300


def test_a_body_of_megabytes_is_read(scripted_server):
    reply = answer(scripted_server, CHAT, messages=user("/hello"), padding="x" * 5_000_000)
    assert reply["choices"][0]["message"]["content"] == "Hello there."


def test_an_oversized_body_is_refused_unread_and_however_well_it_compresses(scripted_server):
    declared = {"Content-Length": str(MAX_REQUEST_BYTES + 1)}
    assert post(scripted_server, CHAT, b"", declared)[0] == 413
    packed = gzip.compress(b" " * (MAX_REQUEST_BYTES + 1), compresslevel=1)
    assert post(scripted_server, CHAT, packed, {"Content-Encoding": "gzip"})[0] == 413


def test_a_zstd_body_is_read_within_the_same_limit(scripted_server):
    def status(data):
        return post(scripted_server, CHAT, data, {"Content-Encoding": "zstd"})[0]

    body = json.dumps({"messages": user("/hello")}).encode()
    assert status(zstd.compress(body)) == 200
    assert status(zstd.compress(body + b" " * MAX_REQUEST_BYTES)) == 413
    assert status(body) == 400


@pytest.mark.parametrize("path", VALID)
@settings(max_examples=100)
@given(data=st.data())
def test_no_value_of_any_field_is_a_server_error(scripted_server, path, data):
    kind, valid = VALID[path]
    # A deadline may rightly pass, which is a 504.
    names = st.sampled_from(sorted(kind.model_fields)) | st.sampled_from(
        sorted(OPTION_NAMES - {"timeout_ms"})
    )
    changes = data.draw(st.dictionaries(names, values, min_size=1, max_size=2))
    status, reply = scripted_server.request("POST", path, valid | changes | {"max_tokens": 3})
    assert status in (200, 400, 404), reply
    assert status != 200 or isinstance(reply, dict) or '"error":{' not in reply


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"max_tokens": 2, "max_new_tokens": 3}),
        (CHAT, {"stream": False, "is_streaming": True}),
        ("/v1/messages", {"max_tokens": 2, "max_new_tokens": 3}),
        ("/v1/messages", {"stop_sequences": ["a"], "stop": ["b"], "max_tokens": 2}),
        ("/v1/responses", {"max_output_tokens": 2, "max_tokens": 3}),
        ("/v1/responses", {"max_output_tokens": 2, "max_new_tokens": 3}),
    ],
)
def test_two_names_for_one_field_must_agree(scripted_server, path, fields):
    first, second, *_ = fields
    status, reply = scripted_server.post(path, **VALID[path][1], **fields)
    assert status == 400
    assert f"'{first}' and '{second}' are two names for one field" in reply["error"]["message"]
    assert (
        scripted_server.post(path, **VALID[path][1], **fields | {second: fields[first]})[0] == 200
    )


def test_an_options_alias_counts_wherever_its_usual_name_does(scripted_server):
    fields = {"max_completion_tokens": 1, "max_new_tokens": 9}
    fields |= {"num_return_sequences": 2, "best_of": 2}
    _, reply = scripted_server.post(CHAT, messages=user("/hello"), **fields)
    assert (len(reply["choices"]), reply["usage"]["completion_tokens"]) == (2, 2)
