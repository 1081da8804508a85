import pytest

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
