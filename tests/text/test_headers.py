import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.text import Reply, allows, prepare, read, read_cut, text_model
from tests.support.text_cases import WEATHER
from tests.support.tool_templates import HARMONY

NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>hm{NEXT}"
FINALS = ["final", "final json", "final <|constrain|>json", "final<|constrain|>JSON"]


@pytest.mark.parametrize(
    ("text", "reply"),
    [
        *((f"{THOUGHT}<|channel|>{each}<|message|>{{}}", Reply("{}", "hm")) for each in FINALS),
        ("<|channel|>commentary?<|message|>a<|end|>", Reply("a")),
        (f"{THOUGHT}{THOUGHT}<|channel|>final<|message|>a", Reply("a", "hmhm")),
        (
            f"<|channel|>analysis code<|message|>hm{NEXT}<|channel|>final<|message|>",
            Reply("", "hm"),
        ),
        (f"{THOUGHT}<|channel|>final It is.", Reply("It is.", "hm")),
        (f"{THOUGHT}<|channel|>final {'word ' * 50}", Reply("word " * 50, "hm")),
        (f"{THOUGHT}<|channel|>fin", Reply("", "hm")),
    ],
)
@settings(max_examples=15)
@given(cuts=st.sets(st.integers(0, 200), max_size=40), has_tools=st.booleans())
def test_only_the_messages_are_shown(text, reply, cuts, has_tools):
    model = text_model("tagged", HARMONY)
    prompt = prepare(model, tools=[WEATHER] * has_tools)
    assert read_cut(prompt, text, cuts) == read(prompt, model.tokenizer.encode(text)) == reply


@pytest.mark.parametrize("header", FINALS)
def test_an_answer_in_a_format_may_have_any_of_them(header):
    model = text_model("tagged", HARMONY)
    prompt = prepare(model, structured_outputs={"json_object": True})
    assert allows(model, prompt, f"{THOUGHT}<|channel|>{header}<|message|>{{}}")
