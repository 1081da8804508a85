"""Each family's own format. Replies are written by the templates, or by hand."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from despina.errors import SetupError
from despina.text.tools.formats import TOOL_FORMATS
from tests.support.text import (
    HELLO,
    Reply,
    allows,
    babble,
    byte_ids,
    prepare,
    prompt_text,
    read,
    text_model,
)
from tests.support.text_cases import PLAIN, ROUND_TRIP, WEATHER
from tests.support.tool_templates import LISTING_TEMPLATES, TEMPLATES

PROPERTIES = {
    "code": {"type": "string"},
    "count": {"type": "integer", "minimum": 1},
    "dry": {"type": "boolean"},
    "mode": {"enum": ["a", "b c", "1"]},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "edits": {"type": "array", "items": {"$ref": "#/$defs/edit"}},
    "path": {"type": "string"},
    "anything": {},
}
EDIT = {"type": "object", "properties": {"old": {"type": "string"}, "at": {"type": "number"}}}
SCHEMA = {"properties": PROPERTIES, "required": ["path"], "$defs": {"edit": EDIT}}
TOOLS = [{"function": {"name": "run", "parameters": SCHEMA}}, {"function": {"name": "run_all"}}]
CLOSING_TAGS = "</parameter>\n</arg_value> </param> ]]> </tool_call> )]"


def model_for(name):
    return text_model("tagged", TEMPLATES[name])


def written(model, *calls):
    """The calls as the template writes them."""
    made = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    before = prompt_text(model, HELLO, tools=TOOLS)
    turns = [*HELLO, {"role": "assistant", "tool_calls": made}]
    text = prompt_text(model, turns, tools=TOOLS, add_generation_prompt=False)
    return text.removeprefix(before).rpartition("<|im_end|>")[0]


def calls_in(model, text, tools=TOOLS):
    """They must be allowed, and the same whether they come as whole tokens or as bytes."""
    prompt = prepare(model, tools=tools)
    assert allows(model, prompt, text)
    reply = read(prompt, model.tokenizer.encode_inner(text))
    assert reply == read(prompt, byte_ids(text))
    assert not reply.text
    return [(name, json.loads(arguments)) for name, arguments in reply.calls]


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize(
    "arguments",
    [
        {"path": "12", "count": 12, "dry": True, "mode": "1", "note": None, "anything": [1.5]},
        {"note": "nullify", "code": "\n  if a < b:\n\tprint(\"é🙂\", 'x\\n')\n\n", "path": ""},
        {"edits": [{"at": -1e-07, "old": "a'\"}]"}, {}], "path": "true", "anything": {"k": None}},
        {"code": CLOSING_TAGS, "path": CLOSING_TAGS, "anything": "plain words"},
    ],
    ids=["types", "code", "nesting", "closing tags"],
)
def test_a_call_as_the_template_writes_it_is_allowed_and_read_back(name, arguments):
    model = model_for(name)
    assert model.describe_formats().startswith(f"tool format {name};")
    assert calls_in(model, written(model, ("run", arguments))) == [("run", arguments)]


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=20)
@given(code=st.text("<>/\\\"'\n ,)}]=aé{", max_size=12))
def test_any_string_survives(name, code):
    model, arguments = model_for(name), {"code": code, "path": code}
    assert calls_in(model, written(model, ("run", arguments))) == [("run", arguments)]


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name != "openai"])
def test_several_calls_are_read(name):
    model, calls = model_for(name), [("run_all", {}), ("run", {"path": "a"}), ("run_all", {})]
    assert calls_in(model, written(model, *calls)) == calls


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize(
    "arguments",
    [
        {"code": "a"},
        {"path": "a", "count": 0},
        {"path": "a", "count": "many"},
        {"path": "a", "mode": "c"},
        {"path": "a", "other": "b"},
        {"path": "a", "edits": [{"at": "x"}]},
    ],
)
def test_a_call_that_breaks_its_schema_is_not_allowed(name, arguments):
    model = model_for(name)
    assert not allows(model, prepare(model, tools=TOOLS), written(model, ("run", arguments)))


@pytest.mark.parametrize("form", TOOL_FORMATS, ids=lambda form: form.names[0])
def test_what_the_server_writes_in_a_format_it_also_reads(form):
    model = text_model("tagged", PLAIN, tool_call_parser=form.names[-1])
    arguments = {"path": "a\n'\"", "dry": False, "edits": [{"old": "b"}], "note": None}
    text = model.traits.tool_format.write([("run", arguments)])
    assert calls_in(model, text) == [("run", arguments)]


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("strict", [False, True])
def test_a_model_that_picks_at_random_makes_valid_calls(name, strict):
    short = {"type": "string", "maxLength": 3}
    inner = {"properties": {"id": short}, "additionalProperties": False, "type": "object"}
    properties = {
        "code": {"type": ["string", "null"], "pattern": "^[a-c]{2}$|^x$"},
        "when": {"type": "string", "format": "time", "maxLength": 12},
        "size": {"enum": [1, "big", [2, {"a": None}]]},
        "pair": {"type": "array", "prefixItems": [short, {"type": "boolean"}], "items": False},
        "some": {"type": "array", "items": inner, "minItems": 2, "maxItems": 3},
    }
    schema = {"properties": properties, "required": ["some", "code"], "additionalProperties": False}
    tools = [{"function": {"name": "f", "parameters": schema, "strict": strict}}]
    model = text_model("tagged", TEMPLATES[name], reasoning_parser="none")
    prompt = prepare(model, tools=tools, tool_choice="required", parallel_tool_calls=False)
    for seed in range(8):
        [(_, arguments)] = read(prompt, babble(model, prompt, seed)).calls
        jsonschema.validate(json.loads(arguments), schema)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_long_string_streams(name):
    model = model_for(name)
    text = written(model, ("run", {"path": "a", "note": "word " * 40}))
    cut = byte_ids(text[: text.rindex("word")])
    assert read(prepare(model, tools=TOOLS), cut, True).calls[0][1].endswith("word word ")


@pytest.mark.parametrize(
    ("literal", "value"),
    [
        ("'it's Jo's'", "it's Jo's"),
        ("'print('s', '')\n'", "print('s', '')\n"),
        (r'"\d\x41\u00e9\ud83d\ude42\U0001F642\""', '\\dAé🙂🙂"'),
    ],
)
def test_a_python_string_may_have_escapes_or_bare_quotes(literal, value):
    text = f"<|tool_call_start|>[run(path={literal}, dry=False)]<|tool_call_end|>"
    assert calls_in(model_for("lfm2"), text) == [("run", {"path": value, "dry": False})]


def test_a_string_may_hold_gemmas_own_tags():
    model, arguments = model_for("gemma4"), {"path": 'a <|"|> b}<tool_call|>'}
    assert calls_in(model, written(model, ("run", arguments))) == [("run", arguments)]


THOUGHT = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
CALL = "<|channel|>commentary to=functions.run_all <|constrain|>json<|message|>{}"


@pytest.mark.parametrize(
    ("name", "text", "reply"),
    [
        ("openai", f"{THOUGHT}{FINAL}a < b", Reply("a < b", "hm")),
        ("openai", f"{FINAL}a <", Reply("a <")),
        ("openai", THOUGHT + CALL, Reply("", "hm", [["run_all", "{}"]])),
        (
            "openai",
            f"{THOUGHT}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{CALL}",
            Reply("Wait.", "hm", [["run_all", "{}"]]),
        ),
        ("gemma4", "<|channel>thought\nhm<channel|>yes", Reply("yes", "hm")),
        (
            "gemma4",
            "<|channel>thought\nhm<channel|><|tool_call>call:run_all{}<tool_call|>",
            Reply("", "hm", [["run_all", "{}"]]),
        ),
    ],
)
def test_channels_are_read_as_reasoning_text_and_calls(name, text, reply):
    model = model_for(name)
    prompt, token_ids = prepare(model, tools=TOOLS), model.tokenizer.encode(text)
    assert allows(model, prompt, token_ids)
    assert read(prompt, token_ids) == reply
    assert reply.calls or read(prepare(model), token_ids) == reply


def test_a_structured_answer_comes_in_harmonys_final_channel():
    model = model_for("openai")
    prompt = prepare(model, structured_outputs={"json_object": True})
    assert allows(model, prompt, f"{THOUGHT}{FINAL}{{}}")
    assert not allows(model, prompt, f"{THOUGHT}{FINAL}no")


def test_harmony_is_shown_earlier_reasoning_and_every_call():
    calls = [{"id": name, "function": {"name": name}} for name in ("run", "run_all")]
    made = {"role": "assistant", "content": "Wait.", "reasoning_content": "hm", "tool_calls": calls}
    results = [
        {"role": "tool", "tool_call_id": id, "content": f"{id}!"} for id in ("run_all", "run")
    ]
    text = prompt_text(model_for("openai"), [*HELLO, made, *results], tools=TOOLS)
    parts = ["analysis<|message|>hm\n\nWait.", "functions.run_all<", "run_all!", "run<", "run!"]
    assert sorted(parts, key=text.index) == parts


@pytest.mark.parametrize(
    ("name", "call"),
    [
        (
            "hermes",
            '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>',
        ),
        ("granite", '<|tool_call|>[{"name": "weather", "arguments": {"city": "Zürich"}}]'),
        ("lfm2", '<|tool_call_start|>[weather(city="Zürich")]<|tool_call_end|>'),
    ],
)
def test_a_template_that_lists_tools_and_renders_no_call_gets_it_as_text(name, call):
    model = text_model("tagged", LISTING_TEMPLATES[name])
    as_text = [ROUND_TRIP[0], {"role": "assistant", "content": call}, ROUND_TRIP[2]]
    text = prompt_text(model, ROUND_TRIP, tools=[WEATHER])
    assert text == prompt_text(model, as_text, tools=[WEATHER])
    assert "examples" not in text
    assert calls_in(model, call, [WEATHER]) == [("weather", {"city": "Zürich"})]


def test_a_special_token_in_an_earlier_calls_argument_stays_text():
    model = text_model("tagged", LISTING_TEMPLATES["granite"])
    call = {"function": {"name": "run", "arguments": {"path": "<|tool_call|>"}}}
    [marker] = model.tokenizer.encode("<|tool_call|>")
    turns = [*HELLO, {"role": "assistant", "tool_calls": [call]}]
    assert prepare(model, turns).token_ids.count(marker) == 1


def test_the_start_up_says_when_the_fallback_is_used():
    assert "fallback" in text_model().describe_formats()


@pytest.mark.parametrize("flag", ["tool_call_parser", "reasoning_parser"])
def test_an_unknown_parser_is_refused_with_the_known_ones(flag):
    with pytest.raises(SetupError, match=r"Unknown --.*'nope'.*gemma4"):
        text_model(**{flag: "nope"})
