"""What a tool's schema allows, and what happens to the parts that cannot be enforced."""

import itertools
import json

import pytest

from despina.errors import RequestError
from tests.support.text import allows, prepare, read, text_model
from tests.support.text_cases import PLAIN

NUMBER = {"type": "integer"}


def caller(schema, parser="hermes", strict=None, **options):
    """Says whether the model may call with some arguments, which must then be read back."""
    model = text_model("tagged", PLAIN, tool_call_parser=parser)
    tools = [{"function": {"name": "f", "parameters": schema, "strict": strict}}]
    prompt = prepare(model, tools=tools, **options)

    def may_call(arguments):
        text = model.traits.tool_format.write([("f", arguments)])
        if not allows(model, prompt, text):
            return False
        assert json.loads(read(prompt, model.tokenizer.encode(text)).calls[0][1]) == arguments
        return True

    return may_call


PARSERS = pytest.mark.parametrize("parser", ["hermes", "qwen3_xml", "gemma4", "pythonic"])


@PARSERS
def test_arguments_come_in_any_order_at_any_depth(parser):
    inner = {"type": "object", "properties": {"x": NUMBER, "y": NUMBER}, "required": ["y"]}
    may_call = caller(
        {"properties": {"a": NUMBER, "b": inner, "c": NUMBER}, "required": ["c"]}, parser
    )
    for order in itertools.permutations({"a": 1, "b": {"y": 1, "x": 2}, "c": 3}.items()):
        assert may_call(dict(order))
    assert not may_call({"a": 1})
    assert not may_call({"c": 1, "b": {"x": 1}})


def test_an_argument_comes_once_and_a_strict_tools_come_in_order():
    schema = {"properties": {"a": NUMBER, "b": NUMBER}}
    assert not caller(schema, strict=True)({"b": 1, "a": 2})
    model = text_model()
    prompt = prepare(model, tools=[{"function": {"name": "f", "parameters": schema}}])
    call = '<tool_call>{"name": "f", "arguments": {"a": 1, "%s": 2}}</tool_call>'
    assert [allows(model, prompt, call % name) for name in "ab"] == [False, True]


@PARSERS
@pytest.mark.parametrize(
    ("odd", "good", "bad"),
    [
        ({"type": "string", "pattern": "^(?!\\.)a+$", "maxLength": 3}, "b", "bbbb"),
        ({"type": "string", "pattern": "(", "format": "colour"}, "b", None),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 2**62, 0.5),
        ({"type": "integer", "minimum": 3, "maximum": 2}, 3, 0.5),
        ({"type": "number", "minimum": 1, "exclusiveMinimum": True, "maximum": "9"}, 10, 0),
        ({"$ref": "#/$defs/nothing"}, [1], None),
        ({"$ref": "http://localhost/schema", "type": "integer"}, 1, [1]),
        ({"$ref": "#/properties/x"}, [1], None),
        (
            {"type": "array", "items": [NUMBER], "uniqueItems": True, "maxItems": 10**9},
            [1, 1],
            [[]],
        ),
        ({"type": "array", "items": {"$ref": "#/properties/x"}}, [[], [[]]], [1]),
        ({"type": "int", "enum": [], "required": True, "properties": []}, "b", None),
        ({"oneOf": [NUMBER, {"type": "number"}], "not": {}}, 1, [1]),
        (
            {"allOf": [{"required": ["a"]}, {"type": "object", "required": ["b"]}]},
            {"b": 1, "a": 2},
            {"a": 1},
        ),
        ({"type": "object", "patternProperties": {"(?=a)": {}}, "minProperties": 1}, {"a": 1}, [1]),
        ("string", "b", None),
    ],
)
def test_what_is_odd_in_a_tool_that_is_not_strict_is_left_to_the_model(parser, odd, good, bad):
    schema = {"properties": {"x": odd, "n": NUMBER}, "required": ["x"]}
    may_call = caller(schema, parser, tool_choice="required")
    assert may_call({"n": 1, "x": good})
    assert not may_call({"n": [], "x": good})
    assert bad is None or not may_call({"x": bad})


@PARSERS
@pytest.mark.parametrize("name", ["a b", "a:b", "a=b", "-é", "'"])
def test_any_name_of_an_argument_works(parser, name):
    assert caller({"properties": {name: NUMBER}}, parser)({name: 1})


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string"},
        {"$ref": "#"},
        {"allOf": [{"anyOf": [{"required": ["x"]}, {}]}] * 40},
        {"properties": {"x": {"enum": [1, *(f"word{n}" for n in range(120_000))]}}},
        {
            "$ref": "#/d/0",
            "d": [{"properties": {"x": {"$ref": f"#/d/{n + 1}"}}} for n in range(2000)],
        },
    ],
    ids=["no object", "circle", "branches", "size", "depth"],
)
def test_no_schema_of_a_tool_that_is_not_strict_fails_its_request(schema):
    model = text_model("tagged", "{{ tools[0].function.name }}", tool_call_parser="hermes")
    prompt = prepare(model, tools=[{"function": {"name": "f", "parameters": schema}}])
    assert allows(model, prompt, '<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>')


@pytest.mark.parametrize(
    ("odd", "reason"),
    [
        ({"type": "array", "uniqueItems": True, "minItems": 2}, "uniqueItems"),
        ({"type": "string", "format": "ipv6"}, "the format 'ipv6'"),
        ({"type": "object", "minProperties": 1}, "minProperties"),
    ],
)
def test_a_strict_tool_is_enforced_in_full_or_refused(odd, reason):
    with pytest.raises(RequestError, match=f"'f' cannot be enforced.*{reason}"):
        caller({"properties": {"x": odd}}, "qwen3_xml", strict=True)


@pytest.mark.parametrize(
    ("parser", "strict"), [("hermes", None), ("hermes", True), ("glm45", None)]
)
def test_a_tool_may_have_hundreds_of_optional_arguments(parser, strict):
    properties = {f"p{n}": NUMBER for n in range(510)}
    model = text_model("tagged", "{{ tools[0].function.name }}", tool_call_parser=parser)
    tool = {"name": "f", "parameters": {"properties": properties}, "strict": strict}
    prompt = prepare(model, tools=[{"function": tool}])
    for value, is_allowed in (1, True), ([], False):
        call = model.traits.tool_format.write([("f", {"p0": 1, "p100": 1, "p509": value})])
        assert allows(model, prompt, call) == is_allowed
