import json

import pytest
from pydantic import ValidationError

from despina.errors import RequestError
from despina_gateway.api.chat_completions import ChatRequest
from tests.support.wire import user

SCHEMA = {"type": "object", "required": ["a"]}
OPENAI_FORMAT = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}


def options_of(**fields):
    return ChatRequest.model_validate({"messages": user("Hi")} | fields).options


@pytest.mark.parametrize(
    "fields",
    [
        {"json_schema": SCHEMA, "response_format": OPENAI_FORMAT},
        {"json_schema": SCHEMA, "response_format": {"type": "json_object"}},
        {"json_schema": SCHEMA, "guided_json": SCHEMA, "format": SCHEMA},
        {"format": "json", "response_format": OPENAI_FORMAT},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "s", **SCHEMA}}},
        {"response_format": OPENAI_FORMAT | {"type": "json_object"}},
        {"format": OPENAI_FORMAT["json_schema"]},
        {"format": json.dumps(SCHEMA)},
        {"format": "json", "structured_outputs": {"json": SCHEMA}},
    ],
    ids="+".join,
)
def test_one_constraint_may_come_under_several_names(fields):
    constraint = options_of(**fields).structured_outputs
    assert constraint.model_dump(exclude_none=True) == {"json_schema": SCHEMA}


@pytest.mark.parametrize(
    "fields",
    [
        {"json_schema": {"type": "object"}, "response_format": OPENAI_FORMAT},
        {"json_schema": {"type": "array"}, "response_format": {"type": "json_object"}},
        {"guided_regex": "a", "response_format": OPENAI_FORMAT},
        {"guided_decoding": {"regex": "a"}, "grammar": 'root ::= "b"'},
    ],
    ids="+".join,
)
def test_constraints_that_differ_are_refused(fields):
    with pytest.raises(RequestError, match=f"'{list(fields)[-1]}' cannot go with another"):
        options_of(**fields)


def test_a_front_ends_idle_settings_fail_no_request():
    options = options_of(dry_base=0.0, dry_sequence_breakers='["\\n"]', seed=-1.0)
    assert (options.dry_base, options.dry_sequence_breakers, options.seed) == (1.75, ["\n"], None)


def test_a_json_schema_format_without_a_schema_is_refused():
    with pytest.raises(ValidationError, match="needs"):
        options_of(response_format={"type": "json_schema", "json_schema": {"name": "s"}})


@pytest.mark.parametrize(
    ("fields", "thinks", "budget"),
    [
        ({"enable_thinking": False}, False, None),
        ({"enable_thinking": True, "thinking_budget": 9}, True, 9),
        ({"think": "false"}, False, None),
        ({"thinking": {"type": "disabled"}}, False, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, True, 9),
        ({"reasoning": {"enabled": False}}, False, None),
        ({"reasoning": {"effort": "none"}}, False, None),
        ({"options": {"reasoning_effort": "low"}}, True, None),
    ],
)
def test_each_providers_field_for_thinking_is_read(fields, thinks, budget):
    options = options_of(**fields)
    assert options.chat_template_kwargs["enable_thinking"] is thinks
    assert options.thinking_token_budget == budget


def test_an_option_may_come_under_another_apis_name():
    options = options_of(max_output_tokens=3, stop_sequences=["a"], skip_reading_prefix_cache=True)
    assert (options.max_tokens, options.stop, options.cache_prompt) == (3, ["a"], False)


def test_only_the_listed_samplers_apply():
    given = {"temperature": 0.2, "top_k": 40, "min_p": 0.1, "repeat_penalty": 2}
    options = options_of(samplers=["top_k", "xtc", "infill"], **given)
    assert (options.temperature, options.top_k, options.min_p) == (1, 40, 0)
    assert (options.repetition_penalty, options.end_when_unsure) == (1, True)
    assert not options_of(samplers=["top_k"]).end_when_unsure
    for samplers in (["top_p", "top_k"], ["magic"], [[1]]):
        with pytest.raises(RequestError, match="'samplers' must be"):
            options_of(samplers=samplers)
