import json
import re

import jsonschema
import numpy as np
import pytest

from despina.errors import RequestError
from tests.support.text import HELLO, allows, babble, byte_ids, prepare, read, text_model
from tests.support.text_cases import HERMES, LLAMA, PLAIN, WEATHER
from tests.support.tiny_tokenizer import EOS_ID

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 3},
        "born": {"anyOf": [{"type": "string", "pattern": "^[0-9]{4}$"}, {"type": "null"}]},
    },
    "required": ["name", "age", "pets", "born"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "pój", "<|im_end|>"]}},
}


@pytest.fixture(params=["bytes", "sentencepiece"])
def model(request):
    return text_model(request.param)


def replies(model, count=15, **constraint):
    prompt = prepare(model, structured_outputs=constraint)
    return [read(prompt, babble(model, prompt, seed)).text for seed in range(count)]


def test_a_model_that_picks_at_random_still_fits_the_schema(model):
    texts = replies(model, json=PERSON)
    assert len(set(texts)) == len(texts)
    for text in texts:
        jsonschema.validate(json.loads(text), PERSON)


def test_json_object_gives_an_object(model):
    assert all(isinstance(json.loads(text), dict) for text in replies(model, json_object=True))


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{2}/\w+ (é|\n)"}, r"[0-9]{2}/[0-9a-zA-Z_]+ (é|\n)"),
        ({"regex": ""}, ""),
        ({"choice": ["a", "a b", '"\\\n🙂', ""]}, r'a|a b|"\\\n🙂|'),
        ({"grammar": 'start: "(" start ")" | BIT\nBIT: "0" | "1"'}, r"\(*[01]\)*"),
        ({"grammar": 'root ::= item ("," item)?\nitem ::= [a-c]'}, "[a-c](,[a-c])?"),
    ],
)
def test_a_regex_a_choice_and_a_grammar_are_held_to(model, constraint, pattern):
    assert all(re.fullmatch(pattern, text) for text in replies(model, **constraint))


def test_every_choice_can_be_given():
    assert set(replies(text_model(), 40, choice=["a", "a b", "c"])) == {"a", "a b", "c"}


def test_json_has_no_room_for_endless_whitespace():
    model = text_model()
    schema = {"type": "object", "x-guidance": {"whitespace_flexible": True}}
    prompt = prepare(model, structured_outputs={"json": schema})
    good = [json.dumps({"a": [1, {}]}, indent=indent) for indent in (None, 2, 4, "\t")]
    good += ['{"a":[1,2]}', '{"a": "  "}']
    bad = [" {}", "{\n\n}", '{"a":  1}', "{} ", "{\n" + " " * 40 + "}"]
    assert [text for text in good + bad if allows(model, prompt, text)] == good


def test_a_finished_grammar_leaves_only_eos_and_leaves_its_logit_alone():
    model = text_model()
    constraint = prepare(model, structured_outputs={"choice": ["a"]}).new_constraint()
    for output_ids in byte_ids("a"), [*byte_ids("a"), EOS_ID, EOS_ID]:
        logits = np.full(model.tokenizer.vocab_size - 5, 1.5, np.float32)
        constraint(logits, output_ids)
        assert np.flatnonzero(logits > -np.inf).tolist() == [EOS_ID]
        assert logits[EOS_ID] == 1.5


def test_a_token_that_breaks_the_grammar_is_an_error_for_that_choice_alone():
    model = text_model()
    prompt = prepare(model, structured_outputs={"choice": ["a"]})
    with pytest.raises(RequestError, match="could not go on"):
        prompt.new_constraint()(np.zeros(model.tokenizer.vocab_size, np.float32), byte_ids("b"))
    assert allows(model, prompt, "a")


def test_a_free_reply_has_no_constraint():
    assert prepare(text_model()).new_constraint() is None


CHAIN = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(20_000)} | {"d20000": {}}


@pytest.mark.parametrize(
    ("constraint", "reason"),
    [
        ({"json": {"type": "array", "uniqueItems": True, "minItems": 2}}, "uniqueItems"),
        ({"json": {"not": {}, "x-guidance": {"lenient": True}}}, "Unimplemented.*not"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 2}}, "Unsatisfiable"),
        ({"json": {"$ref": "#/$defs/missing"}}, "missing"),
        ({"json": {"$ref": "#"}}, "no text can satisfy it"),
        ({"json": {"$ref": "#/$defs/d0", "$defs": CHAIN}}, "too deep"),
        ({"json": {"oneOf": [{"minLength": 1}, {"maxLength": 2}]}}, "use anyOf"),
        ({"json": {"items": {"properties": dict.fromkeys(map(str, range(1001)), True)}}}, "1,000"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": "a" * 2**20}, "Make it smaller"),
        ({"grammar": "start: nothing"}, "unknown name.*nothing"),
        ({"grammar": "root ::= ("}, "neither Lark nor GBNF"),
    ],
)
def test_what_cannot_be_enforced_is_refused_with_the_reason(constraint, reason):
    with pytest.raises(RequestError, match=reason) as refusal:
        prepare(text_model(), structured_outputs=constraint)
    assert refusal.value.param == "structured_outputs"


def test_a_large_schema_is_enforced():
    model = text_model()
    fields = {f"field{n}": {"const": n} for n in range(300)}
    schema = {"properties": fields, "additionalProperties": False}
    prompt = prepare(model, structured_outputs={"json": schema})
    assert allows(model, prompt, '{"field299": 299}')
    assert not allows(model, prompt, '{"field299": 298}')


@pytest.mark.parametrize("count", [510, 1000])
def test_an_object_may_have_hundreds_of_optional_properties(count):
    model = text_model()
    schema = {"properties": {f"p{n}": {"type": "integer"} for n in range(count)}}
    prompt = prepare(model, structured_outputs={"json": schema})
    assert allows(model, prompt, '{"p0": 1, "p1": 2, "p509": 3}')


def opened(model, opening, **options):
    messages = [*HELLO, {"role": "assistant", "content": opening}]
    schema = {"properties": {"a": {"type": "integer"}}, "required": ["a"], "type": "object"}
    constraint = {"structured_outputs": {"json": schema}}
    return prepare(model, messages, continue_final_message=True, **constraint, **options)


@pytest.mark.parametrize(
    ("template", "opening", "rest", "options"),
    [
        (HERMES, "{", '"a": 1}', {}),
        (HERMES, '{"a": 1', "2}", {"tools": [WEATHER]}),
        (HERMES, '<think>hm</think>\n{"a', '": 1}', {}),
        (PLAIN + "{# <think> #}", "<think>hm", '</think>{"a": 1}', {}),
        (LLAMA, '{"a": ', " 1}", {}),
    ],
    ids=["brace", "tools", "after thinking", "while thinking", "trimmed"],
)
def test_a_grammar_starts_after_the_callers_opening(template, opening, rest, options):
    model = text_model("marked", template)
    prompt = opened(model, opening, **options)
    assert allows(model, prompt, rest)
    assert not allows(model, prompt, '{"a": 1}')
    assert allows(model, opened(model, ""), '{"a": 1}')


def test_an_opening_that_breaks_the_grammar_is_refused():
    with pytest.raises(RequestError, match="does not begin a reply in the output format"):
        opened(text_model(), "Here it is: {")


def test_only_requests_with_one_salt_share_a_compiled_grammar():
    def grammar(salt):
        prompt = prepare(text_model(), structured_outputs={"regex": "salted"}, cache_salt=salt)
        return prompt.new_constraint()._grammar

    assert grammar("a") is grammar("a") is not grammar("b")
