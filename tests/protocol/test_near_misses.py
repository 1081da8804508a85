import anthropic.types.beta.message_create_params as anthropic_beta
import ollama
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params

from despina.errors import RequestError
from despina.protocol.near_misses import refuse_near_misses
from despina_gateway.api.chat_completions import ChatRequest
from despina_gateway.api.completions import CompletionRequest
from despina_gateway.api.embeddings import EmbeddingRequest
from despina_gateway.api.infill import InfillRequest
from despina_gateway.api.messages.request import CountRequest, MessagesRequest
from despina_gateway.api.ollama.request import OllamaChatRequest, OllamaGenerateRequest
from despina_gateway.api.responses.request import ResponseRequest
from tests.support.wire import user

BODIES = {
    ChatRequest: {"messages": user("Hi")},
    CompletionRequest: {"prompt": "Hi"},
    InfillRequest: {},
    MessagesRequest: {"messages": user("Hi"), "max_tokens": 1},
    OllamaChatRequest: {"messages": user("Hi")},
    OllamaGenerateRequest: {"prompt": "Hi"},
    ResponseRequest: {"input": "Hi"},
}


@pytest.mark.parametrize("kind", BODIES)
@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("temprature", "temperature"),
        ("tempreture", "temperature"),
        ("cache_sallt", "cache_salt"),
        ("topP", "top_p"),
        ("sede", "seed"),
        ("enable_thinkng", "enable_thinking"),
    ],
)
def test_a_near_miss_is_refused_on_every_route(kind, typed, meant):
    for fields in ({typed: 1}, {"options": {typed: 1}}):
        with pytest.raises(RequestError, match=f"'{typed}'. Did you mean '{meant}'"):
            kind.model_validate(BODIES[kind] | fields)


@pytest.mark.parametrize(
    ("kind", "fields", "meant"),
    [
        (ChatRequest, {"messages": [{"role": "user", "contnet": "Hi"}]}, "content"),
        (ChatRequest, {"stream_options": {"include_usge": True}}, "include_usage"),
        (ChatRequest, {"tools": [{"function": {"name": "f", "paramters": {}}}]}, "parameters"),
        (OllamaChatRequest, {"options": {"num_cxt": 9}}, "num_ctx"),
        (EmbeddingRequest, {"input": "Hi", "dimension": 8}, "dimensions"),
    ],
)
def test_so_is_one_inside_a_field_or_for_an_embedding(kind, fields, meant):
    with pytest.raises(RequestError, match=f"Did you mean '{meant}'"):
        kind.model_validate(BODIES.get(kind, {}) | fields)


@given(st.sampled_from(sorted(n for n in ChatRequest.known_names() if len(n) > 5)), st.data())
def test_any_doubled_letter_is_noticed(name, data):
    at = data.draw(st.integers(0, len(name) - 1))
    with pytest.raises(RequestError):
        refuse_near_misses([name[: at + 1] + name[at:]], ChatRequest.known_names())


def test_a_second_spelling_beside_the_right_one_is_ignored():
    fields = {"messages": user("Hi"), "max_tokens": 5, "maxTokens": 5, "shoe_size": 9}
    assert ChatRequest.model_validate(fields).options.max_tokens == 5


@pytest.mark.parametrize("kind", [*BODIES, CountRequest])
def test_no_field_of_an_sdk_is_taken_for_a_near_miss(kind):
    for parameters in (
        chat_params.CompletionCreateParamsBase,
        completion_create_params.CompletionCreateParamsBase,
        response_create_params.ResponseCreateParamsBase,
        anthropic_beta.MessageCreateParamsBase,
        ollama.Options,
    ):
        for name in parameters.__annotations__:
            refuse_near_misses([name], kind.known_names())
