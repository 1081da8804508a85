import itertools
import json
import re

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from despina.errors import RequestError
from despina.protocol.options import GenerationOptions
from despina.text import Piece
from despina.text.tools import formats
from despina.text.tools.calls import CallSplitter, ToolUse
from tests.support import text_cases
from tests.support.text import HELLO, Reply, allows, babble, byte_ids, prepare, read, text_model
from tests.support.text_cases import ROUND_TRIP, WEATHER

TOOLS = [WEATHER, {"function": {"name": "weather_now"}}]
OSLO = '{"city": "O}\\"s{lo", "days": 2}'
CALLS = [["weather", OSLO], ["weather_now", "{}"]]

HERMES_ONE = f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>'
HERMES_TWO = HERMES_ONE + '\n<tool_call>{"name":"weather_now","arguments":{}}</tool_call>'
LLAMA_ONE = f'{{"name": "weather", "parameters": {OSLO}}}'
MISTRAL_TWO = (
    f'[TOOL_CALLS][{{"name": "weather", "arguments": {OSLO}}}, '
    '{"name": "weather_now", "arguments": {}}]'
)
EXAMPLES = [
    ("HERMES", HERMES_TWO, Reply(calls=CALLS)),
    ("HERMES", f"\n{HERMES_ONE}", Reply(calls=CALLS[:1])),
    ("HERMES", f"I will look. {HERMES_ONE}", Reply("I will look. ", calls=CALLS[:1])),
    ("HERMES", " 1 < 2 <tool", Reply(" 1 < 2 <tool")),
    ("PLAIN", HERMES_TWO, Reply(calls=CALLS)),
    ("LLAMA", LLAMA_ONE, Reply(calls=CALLS[:1])),
    ("LLAMA", f"<|python_tag|>{LLAMA_ONE}", Reply(calls=CALLS[:1])),
    ("LLAMA", f'{{"type": "function", {LLAMA_ONE[1:]}', Reply(calls=CALLS[:1])),
    ("LLAMA", 'Write {"name": 1}', Reply('Write {"name": 1}')),
    ("LLAMA", '{"size": 1}', Reply('{"size": 1}')),
    ("MISTRAL", MISTRAL_TWO, Reply(calls=CALLS)),
    (
        "MISTRAL_ARGS",
        f"Yes.[TOOL_CALLS]weather[ARGS]{OSLO}[TOOL_CALLS]weather_now[ARGS]{{}}",
        Reply("Yes.", calls=CALLS),
    ),
]


def model_for(template, tokenizer="marked", **settings):
    return text_model(tokenizer, getattr(text_cases, template), **settings)


@pytest.mark.parametrize("tokenizer", ["marked", "sentencepiece"])
@pytest.mark.parametrize(("template", "text", "reply"), EXAMPLES)
def test_each_familys_format_is_detected_allowed_and_read(tokenizer, template, text, reply):
    model = model_for(template, tokenizer)
    prompt = prepare(model, tools=TOOLS)
    assert allows(model, prompt, text)
    assert read(prompt, model.tokenizer.encode_inner(text)) == reply


@given(st.sampled_from(EXAMPLES), st.sets(st.integers(0, 160)))
def test_where_tokens_end_makes_no_difference(example, cuts):
    template, text, expected = example
    form = getattr(formats, {"PLAIN": "HERMES", "LLAMA": "LLAMA3"}.get(template, template))
    use = ToolUse.of(GenerationOptions(tools=TOOLS), form)
    splitter, reply = CallSplitter(use, itertools.repeat("id")), Reply()
    for start, end in itertools.pairwise([0, *sorted(cuts), None]):
        plain, deltas = splitter.push(text[start:end])
        reply.add(Piece(plain, tool_calls=deltas))
    reply.text += splitter.flush()
    assert reply == expected


def test_the_parser_can_be_named():
    model = model_for("HERMES", tool_call_parser="llama3_json")
    assert read(prepare(model, tools=TOOLS), byte_ids(LLAMA_ONE)).calls == CALLS[:1]


@pytest.mark.parametrize("template", ["HERMES", "LLAMA", "MISTRAL", "MISTRAL_ARGS"])
def test_a_model_that_picks_at_random_makes_a_valid_call_when_one_is_required(template):
    model = model_for(template, reasoning_parser="none")
    prompt = prepare(model, tools=TOOLS, tool_choice="required")
    replies = [read(prompt, babble(model, prompt, seed)) for seed in range(15)]
    assert all(reply.calls and not reply.text for reply in replies)
    calls = [call for reply in replies for call in reply.calls]
    assert {name for name, _ in calls} == {"weather", "weather_now"}
    for name, arguments in calls:
        schema = WEATHER["function"]["parameters"] if name == "weather" else {"const": {}}
        jsonschema.validate(json.loads(arguments), schema)


NAMED = {"type": "function", "function": {"name": "weather"}}
NOW = '<tool_call>{"name": "weather_now", "arguments": {}}</tool_call>'


@pytest.mark.parametrize(
    ("options", "good", "bad"),
    [
        ({}, ["hello", "", HERMES_TWO, f"{NOW} and"], ["<tool_call> no", NOW.replace("now", "x")]),
        ({}, [], [HERMES_ONE.replace("2}", '"2"}'), HERMES_ONE.replace("days", "other")]),
        ({"tool_choice": "required"}, [HERMES_TWO, NOW], ["hello", "", f"so {NOW}"]),
        ({"tool_choice": NAMED}, [HERMES_ONE], [NOW, f"{HERMES_ONE}\n{HERMES_ONE}"]),
        ({"parallel_tool_calls": False}, [HERMES_ONE], [HERMES_TWO]),
        ({"structured_outputs": {"json_object": True}}, ['{"a": 1}', NOW], ["hello"]),
        ({"structured_outputs": {"json_object": True}, "tool_choice": "required"}, [NOW], ["{}"]),
        ({"tool_choice": "required"}, [f"{NOW}\n"], [f"{NOW} and"]),
    ],
)
def test_the_grammar_follows_the_request(options, good, bad):
    model = model_for("HERMES")
    prompt = prepare(model, tools=TOOLS, **options)
    assert [text for text in good + bad if allows(model, prompt, text)] == good


@pytest.mark.parametrize("template", ["HERMES", "LLAMA", "MISTRAL"])
@pytest.mark.parametrize("answer", ['{"name": "<tool_call>[TOOL_CALLS]"}', "[1]"])
def test_a_structured_answer_is_never_taken_for_a_call(template, answer):
    model = model_for(template, "bytes")
    prompt = prepare(model, tools=TOOLS, structured_outputs={"json": {}})
    assert allows(model, prompt, answer)
    assert read(prompt, model.tokenizer.encode(answer)) == Reply(answer)


def test_tool_choice_none_reads_no_calls():
    prompt = prepare(model_for("HERMES"), tools=TOOLS, tool_choice="none")
    assert prompt.new_constraint() is None
    assert read(prompt, byte_ids(NOW)) == Reply(NOW)


def test_arguments_stream_and_a_cut_call_keeps_what_it_had():
    prompt = prepare(model_for("HERMES"), tools=TOOLS)
    cut = HERMES_ONE.index("O}")
    assert read(prompt, byte_ids(HERMES_ONE[:cut]), True) == Reply(
        calls=[["weather", '{"city": "']]
    )
    assert read(prompt, byte_ids(HERMES_ONE[:20]), True) == Reply()
    reader = prompt.new_reader()
    last = [reader.push(token_id) for token_id in byte_ids(HERMES_ONE[: cut + 1])][-1]
    assert [delta.arguments for delta in last.tool_calls] == ["O"]


@pytest.mark.parametrize("name", ['a"b\\', "é /x", "a\nb"])
def test_any_name_works(name):
    model = model_for("HERMES", reasoning_parser="none")
    prompt = prepare(model, tools=[{"function": {"name": name}}], tool_choice="required")
    assert read(prompt, babble(model, prompt, 0)).calls[0] == [name, "{}"]


def test_ids_repeat_with_the_request_and_differ_within_a_conversation():
    def ids(messages, seed):
        prompt = prepare(model_for("HERMES"), messages, tools=TOOLS, seed=seed)
        return [each for _choice in range(2) for each in read(prompt, byte_ids(HERMES_TWO)).ids]

    assert ids(HELLO, 1) == ids(HELLO, 1)
    assert len({*ids(HELLO, 1), *ids(HELLO, 2), *ids(ROUND_TRIP, 1)}) == 12


def test_mistrals_ids_are_nine_letters_or_digits():
    reply = read(prepare(model_for("MISTRAL"), tools=TOOLS), byte_ids(MISTRAL_TWO))
    assert [bool(re.fullmatch("[a-zA-Z0-9]{9}", each)) for each in reply.ids] == [True, True]


def tagging(**fields):
    tags = {"type": "array", "uniqueItems": True, "minItems": 2}
    return [{"function": {"name": "tag", "parameters": {"properties": {"tags": tags}}, **fields}}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": "required"}, "tools is empty"),
        ({"tools": TOOLS[1:], "tool_choice": NAMED}, "'weather', which is not in tools"),
        ({"tools": tagging(strict=True)}, "'tag' cannot be enforced.*uniqueItems"),
        (
            {
                "tools": [
                    {"function": {"name": "f", "parameters": {"type": "string"}, "strict": True}}
                ]
            },
            "'f' must",
        ),
    ],
)
def test_tools_that_cannot_be_honoured_are_refused(options, message):
    with pytest.raises(RequestError, match=message):
        prepare(model_for("HERMES"), **options)
