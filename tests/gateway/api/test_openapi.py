import re
from pathlib import Path

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from despina_gateway.api import (
    chat_completions,
    completions,
    embeddings,
    infill,
    messages,
    ollama,
    responses,
    scores,
    tei,
    tokens,
)
from despina_gateway.api.chat_completions import ChatRequest
from despina_gateway.api.completions import CompletionRequest
from despina_gateway.api.embeddings import EmbeddingRequest
from despina_gateway.api.messages.request import MessagesRequest
from despina_gateway.api.responses.request import ResponseRequest
from despina_gateway.api.tokens import TokenizeRequest
from tests.support.wire import CHAT_TOOLS, user

APIS = (chat_completions, completions, infill, responses, messages, tokens, ollama)
APIS += (embeddings, scores, tei)
POSTS = [route.path for api in APIS for route in api.routes if route.method == "POST"]
#: The routes that a model that writes text would only refuse.
ENCODING = [route.path for api in (embeddings, scores, tei, ollama.embed) for route in api.routes]

CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]
SCORES = {"prompt_logprobs": 1, "return_token_ids": True, "return_timings": True}


@pytest.fixture(scope="module")
def schema(scripted_server):
    document = schemathesis.openapi.from_url(f"{scripted_server.url}/openapi.json")
    document.validate()
    return document


def fuzzing(num_examples):
    return settings(
        max_examples=num_examples, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )


def test_the_document_lists_mounted_routes_and_usable_options(pieces_server):
    _, document = pieces_server.get("/openapi.json")
    assert document["servers"] == [{"url": "/llm"}]
    assert {"/health", "/v1/models", "/v1/responses/{response_id}"} <= document["paths"].keys()
    fields = document["components"]["schemas"]["ChatRequest"]["properties"]
    assert (fields["logprobs"]["type"], fields["min_p"]["maximum"]) == ("boolean", 1)
    assert "return_logits" not in fields


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": user("/both"), "tools": CHAT_TOOLS, **SCORES}),
        ("/v1/completions", {"prompt": "a /hello", "echo": True, "logprobs": 1, **SCORES}),
        ("/v1/responses", {"input": "/ponder", "top_logprobs": 1}),
        ("/v1/messages", {"messages": user("/ponder"), "max_tokens": 20}),
    ],
)
def test_a_full_reply_is_as_documented(schema, path, body):
    case = schema[path]["POST"].Case(body=body)
    assert case.call_and_validate(checks=CHECKS).status_code == 200


@pytest.mark.parametrize("path", [path for path in POSTS if path not in ENCODING])
@fuzzing(15)
@given(data=st.data())
def test_whatever_the_document_allows_is_answered_as_documented(schema, path, data):
    case = data.draw(schema[path]["POST"].as_strategy())
    # A made-up model would stop every request at the door, and a deadline may rightly pass.
    case.body |= {"model": None, "timeout_ms": None, "max_tokens": 2}
    case.call_and_validate(checks=CHECKS)


@pytest.mark.parametrize("path", ENCODING)
def test_so_it_is_by_models_that_embed_score_and_classify(retrieval_server, path):
    operation = schemathesis.openapi.from_url(f"{retrieval_server.url}/openapi.json")[path]["POST"]
    statuses = []

    @fuzzing(25)
    @given(case=operation.as_strategy())
    def call(case):
        case.body["model"] = "moods" if path == "/classify" else None
        statuses.append(case.call_and_validate(checks=CHECKS).status_code)

    call()
    assert 200 in statuses


def test_the_manual_names_every_route_and_field():
    manual = (Path(__file__).parents[3] / "docs/reference/http-api.md").read_text(encoding="utf-8")
    words = set(re.findall(r"[\w/{}.]+", " ".join(re.findall(r"`([^`\n]+)`", manual))))
    names = {route.path for api in APIS for route in api.routes}
    for body in (ChatRequest, CompletionRequest, MessagesRequest, ResponseRequest, TokenizeRequest):
        names |= body.model_fields.keys() | body.UNSUPPORTED.keys()
    assert names - words == set()


def test_the_page_on_embeddings_names_every_field():
    page = (Path(__file__).parents[3] / "docs/embeddings.md").read_text(encoding="utf-8")
    assert [name for name in EmbeddingRequest.model_fields if f"`{name}`" not in page] == []
