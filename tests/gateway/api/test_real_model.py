"""SmolLM2-135M, unquantised, through the `openai` SDK."""

import json

import jsonschema
import openai
import pytest

from tests.support.reference import GREEDY as REFERENCE
from tests.support.reference import TOLERANCE, assert_generated_as_recorded
from tests.support.wire import CHAT_TOOLS, WEATHER, user

GREEDY = {"model": REFERENCE["model"], "temperature": 0}
RECORDED = {**GREEDY, "max_tokens": 32, "extra_body": {"return_token_ids": True}}


@pytest.fixture(scope="module")
def client(smollm_server):
    with openai.OpenAI(base_url=f"{smollm_server.url}/v1", api_key="unused") as sdk:
        yield sdk


@pytest.mark.parametrize("case", REFERENCE["chats"])
def test_chats_match_transformers(client, case):
    reply = client.chat.completions.create(messages=case["messages"], logprobs=True, **RECORDED)
    (choice,) = reply.choices
    assert reply.prompt_token_ids == case["prompt_ids"]
    logprobs = [token.logprob for token in choice.logprobs.content]
    assert_generated_as_recorded(case, choice.message.content, choice.token_ids, logprobs)


def test_a_batch_of_completions_matches_transformers(client):
    cases = REFERENCE["completions"]
    prompts = [case["prompt"] for case in cases]
    reply = client.completions.create(prompt=prompts, logprobs=0, **RECORDED)
    for case, choice in zip(cases, reply.choices, strict=True):
        assert choice.prompt_token_ids == case["prompt_ids"]
        assert_generated_as_recorded(
            case, choice.text, choice.token_ids, choice.logprobs.token_logprobs
        )


def test_a_scored_text_matches_transformers(client):
    case = REFERENCE["scored"]
    reply = client.completions.create(
        prompt=case["ids"], echo=True, logprobs=0, max_tokens=0, **GREEDY
    )
    assert reply.choices[0].text == case["text"]
    logprobs = reply.choices[0].logprobs.token_logprobs
    assert logprobs == pytest.approx(case["logprobs"], abs=TOLERANCE)


def test_tools_are_not_dropped_though_the_template_knows_none(client):
    request = {"messages": user("What is the weather in Oslo?"), **GREEDY}
    without = client.chat.completions.create(max_tokens=1, **request)
    reply = client.chat.completions.create(
        tools=CHAT_TOOLS[:1], tool_choice="required", max_tokens=64, **request
    )
    assert reply.usage.prompt_tokens > without.usage.prompt_tokens + 30
    assert reply.choices[0].finish_reason == "tool_calls"
    arguments = json.loads(reply.choices[0].message.tool_calls[0].function.arguments)
    jsonschema.validate(arguments, WEATHER["parameters"])


def test_strict_json_comes_to_an_end(client):
    schema = {"name": "place", "strict": True, "schema": WEATHER["parameters"]}
    reply = client.chat.completions.create(
        messages=user("What is the capital of France?"),
        response_format={"type": "json_schema", "json_schema": schema},
        max_tokens=32,
        **GREEDY,
    )
    assert reply.choices[0].finish_reason == "stop"
    assert json.loads(reply.choices[0].message.content) == {"city": "Paris"}


def test_a_question_with_no_options_always_gets_the_same_right_answer(client):
    request = {"model": REFERENCE["model"], "messages": user("What is the capital of France?")}
    replies = [client.chat.completions.create(**request, max_tokens=12) for _ in range(2)]
    (text,) = {reply.choices[0].message.content for reply in replies}
    assert "Paris" in text
