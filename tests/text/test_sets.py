import json
from typing import Literal

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from despina.errors import RequestError
from tests.support.text import babble, byte_ids, prepare, read, read_cut, text_model
from tests.support.text_cases import HERMES
from tests.support.tool_templates import TEMPLATES


class Post(BaseModel):
    tags: set[str]
    words: list[str]
    replies: "list[Post] | None"


WORDS = st.lists(st.text('a",]\\', max_size=2), max_size=5)


@settings(max_examples=60)
@given(WORDS, WORDS, st.sampled_from([None, 2]), st.sets(st.integers(0, 300), max_size=60))
def test_only_a_sets_repeats_are_left_out(outer, inner, indent, cuts):
    def post(as_tags):
        reply = {"tags": as_tags(inner), "words": inner, "replies": None}
        post = {"tags": as_tags(outer), "words": outer, "replies": [reply, reply]}
        return json.dumps(post, indent=indent)

    prompt = prepare(text_model(), structured_outputs={"json": Post.model_json_schema()})
    assert read_cut(prompt, post(list), cuts).text == post(lambda tags: [*dict.fromkeys(tags)])


def test_items_are_equal_as_json_schema_has_it():
    prompt = prepare(text_model(), structured_outputs={"json": {"uniqueItems": True}})
    text = '[1, 1.0, true, "\\u0061", "a", {"a": 1, "b": 2}, {"b": 2, "a": 1}]'
    assert json.loads(read(prompt, byte_ids(text)).text) == [1, True, "a", {"a": 1, "b": 2}]
    assert read(prompt, byte_ids('[1, 1, "cut'), truncated=True).text == '[1, "cut'


def test_a_model_that_only_repeats_itself_is_made_to_end_the_set():
    model = text_model()
    prompt = prepare(model, structured_outputs={"json": {"type": "array", "uniqueItems": True}})
    [comma] = byte_ids(",")

    def may_go_on(text):
        logits = np.zeros(model.tokenizer.vocab_size, np.float32)
        prompt.new_constraint()(logits, byte_ids(text))
        return logits[comma] == 0

    assert may_go_on("[1, 1, 1, 1") and may_go_on("[1, 1, 1, 2, 1, 1, 3")
    assert may_go_on("[1, 1, 1, 1, [2") and not may_go_on("[1, 1, 1, 1, 2")


class Choice(BaseModel, extra="forbid"):
    colours: set[Literal["r", "g", "b"]] = Field(min_length=2)
    flags: set[bool]


@pytest.mark.parametrize("template", [None, HERMES, TEMPLATES["qwen3_coder"]], ids=range(3))
def test_a_model_that_picks_at_random_gives_sets_of_the_right_size(template):
    schema = Choice.model_json_schema()
    model = text_model("tagged", template or HERMES, reasoning_parser="none")
    tools = [{"function": {"name": "f", "parameters": schema, "strict": True}}]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    prompt = prepare(model, **options if template else {"structured_outputs": {"json": schema}})
    for seed in range(10):
        reply = read(prompt, babble(model, prompt, seed, favourites='",'))
        jsonschema.validate(json.loads(reply.calls[0][1] if template else reply.text), schema)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "uniqueItems": True, "minItems": 2},
        {"allOf": [{"uniqueItems": True}, {"minItems": 2}]},
        {"anyOf": [{"uniqueItems": True}, {"maxItems": 3}]},
    ],
)
def test_a_set_that_could_come_out_wrong_is_refused(schema):
    with pytest.raises(RequestError, match="uniqueItems"):
        prepare(text_model(), structured_outputs={"json": schema})
