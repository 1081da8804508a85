"""Whatever pieces a reply is cut into, and wherever a call stands, nothing is lost or leaks."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from despina.text.tools.formats import TOOL_FORMATS
from tests.support.text import Reply, allows, byte_ids, prepare, read, read_cut, text_model
from tests.support.text_cases import HERMES, PLAIN, WEATHER
from tests.support.tiny_tokenizer import EOS_ID

CUTS = st.sets(st.integers(0, 400), max_size=60)
OSLO, ROME = (["weather", json.dumps({"city": city})] for city in ("Oslo", "Rome"))
JSON_CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
CALL = f"<tool_call>\n{JSON_CALL}\n</tool_call>"
OTHER = CALL.replace("Oslo", "Rome")
BROKEN = '<tool_call>\n{"name": "weather", "arguments": {"city": ...'
PRETTY = json.dumps(json.loads(JSON_CALL), indent=2)

EXAMPLES = [
    (f"<think>hm\n{CALL}\n</think>\n\n", Reply("", "hm\n", [OSLO])),
    (f"<think>hm{CALL}", Reply("", "hm", [OSLO])),
    (f"<think>hm<tool_call>\n{JSON_CALL}", Reply("", "hm", [OSLO])),
    (f"<think>{CALL}\n\n\n{OTHER}</think>I will look.", Reply("I will look.", "", [OSLO, ROME])),
    (f"<think>{BROKEN} {CALL}</think>", Reply("", f"{BROKEN} ", [OSLO])),
    (f"<think>{CALL} Yes.</think>", Reply("", f"{CALL} Yes.", [OSLO])),
    # These only draft a call.
    (f"<think>{CALL} No.</think>It rains.", Reply("It rains.", f"{CALL} No.")),
    (f"<think>{CALL}</think>{OTHER}", Reply("", CALL, [ROME])),
    (f"<think>{CALL.replace('weather', 'x')}</think>", Reply("", CALL.replace("weather", "x"))),
    (JSON_CALL, Reply(calls=[OSLO])),
    (f"<think>hm</think>\n\n```json\n{PRETTY}\n```\n", Reply("", "hm", [OSLO])),
    (f"<tools>\n{JSON_CALL}\n</tools>", Reply(calls=[OSLO])),
    (f"[{JSON_CALL}, {JSON_CALL.replace('Oslo', 'Rome')}]", Reply(calls=[OSLO, ROME])),
    (f"{JSON_CALL}\n{JSON_CALL.replace('Oslo', 'Rome')}", Reply(calls=[OSLO, ROME])),
    ('{"parameters": {"city": "Oslo"}, "name": "weather"}', Reply(calls=[OSLO])),
    (json.dumps({"function": {"name": "weather", "arguments": OSLO[1]}}), Reply(calls=[OSLO])),
    *(
        (text, Reply(text))
        for text in (
            f"Call it so: {JSON_CALL}",
            f"{JSON_CALL} is how to call it.",
            JSON_CALL.replace("weather", "Ada"),
            JSON_CALL[:-1],
            '{"name": "weather"}',
            json.dumps(WEATHER["function"]),
            "```python\nprint(1)\n```",
        )
    ),
    (f"So. {CALL}\nAnd {OTHER} Done.", Reply("So. \nAnd  Done.", calls=[OSLO, ROME])),
    (f"{CALL}\n\n\n{OTHER}\n", Reply(calls=[OSLO, ROME])),
]


@pytest.mark.parametrize(("text", "reply"), EXAMPLES)
@settings(max_examples=15)
@given(cuts=CUTS)
def test_what_the_model_meant_is_read_however_it_is_cut(text, reply, cuts):
    assert read_cut(prepare(text_model("marked", HERMES), tools=[WEATHER]), text, cuts) == reply


@pytest.mark.parametrize(("text", "reply"), EXAMPLES)
def test_the_grammar_lets_the_model_write_it(text, reply):
    model = text_model("marked", HERMES)
    prompt = prepare(model, tools=[WEATHER])
    assert allows(model, prompt, text)
    assert read(prompt, byte_ids(text)) == reply


PROSE = st.text("ab<{[ \n.", max_size=6).map(lambda text: f"w{text}w")


@pytest.mark.parametrize(
    "form",
    [each for each in TOOL_FORMATS if each.follows_text and each.joint],
    ids=lambda form: form.names[0],
)
@settings(max_examples=12)
@given(thought=PROSE, before=PROSE, after=PROSE, place=st.integers(0, 4), cuts=CUTS)
def test_a_call_may_stand_anywhere(form, thought, before, after, place, cuts):
    model = text_model("tagged", PLAIN + "{# <think> #}", tool_call_parser=form.names[-1])
    call = model.traits.tool_format.write([("weather", {"city": "Oslo"})])
    text, answer = [
        (f"<think>{thought}{call}", ""),
        (f"<think>{thought}{call}\n</think>{after}", after),
        (f"<think>{thought}</think>{call}", ""),
        (f"<think>{thought}</think>{before}{call}", before),
        (f"<think>{thought}</think>{before}{call}{after}", before + after),
    ][place]
    prompt = prepare(model, tools=[WEATHER])
    assert allows(model, prompt, text)
    assert read_cut(prompt, text, cuts) == Reply(answer, thought, [OSLO])


@pytest.mark.parametrize("text", [JSON_CALL, f"<think>{CALL}"])
def test_a_stray_call_is_held_to_what_the_request_demands(text):
    def calls(text, strict=True, truncated=False, **options):
        tools = [{"function": WEATHER["function"] | {"strict": strict}}]
        prompt = prepare(text_model("marked", HERMES), tools=tools, **options)
        return read(prompt, byte_ids(text), truncated).calls

    assert calls(text) == [OSLO]
    assert calls(text, truncated=True) == calls(text, tool_choice="none") == []
    for wrong in text.replace('"Oslo"', "1"), text.replace("city", "town"):
        assert calls(wrong) == [] != calls(wrong, strict=False)
    twice = text + text.removeprefix("<think>")
    assert (calls(twice), calls(twice, parallel_tool_calls=False)) == ([OSLO, OSLO], [OSLO])


@pytest.mark.parametrize("text", ["Hi", '{"name": "Ada"', "```py", "[1", "<b>"])
def test_text_that_can_be_no_call_is_not_held_back(text):
    reader = prepare(text_model("marked", HERMES), tools=[WEATHER]).new_reader()
    assert "".join(reader.push(each).text for each in byte_ids(text)) == text


@pytest.mark.parametrize(
    ("so_far", "otherwise"),
    [("", "{"), ("\n", "{"), ("<think>hm</think>\n\n", "{"), (CALL, None), (CALL + "\n", None)],
)
@pytest.mark.parametrize("tokenizer", ["marked", "bytes"])
def test_masked_prose_does_not_turn_into_a_call(tokenizer, so_far, otherwise):
    model = text_model(tokenizer, HERMES)
    prompt = prepare(model, tools=[WEATHER], structured_outputs={"json_object": True})
    prose, call, answer = byte_ids("T<{")

    def choice(prose_logit):
        logits = np.full(model.tokenizer.vocab_size, -30, np.float32)
        logits[[prose, call, answer, EOS_ID]] = prose_logit, -10.6, -20, -25
        prompt.new_constraint()(logits, byte_ids(so_far))
        return logits.argmax()

    assert choice(0) == (answer if otherwise else EOS_ID)
    assert choice(-11) == call
