import json
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from hypothesis import given
from hypothesis import strategies as st

from despina.settings import DecoderSettings
from despina.text import TextModel
from tests.support.text import Reply, byte_ids, prepare, read, text_model
from tests.support.text_cases import RECORDING

IM_START = 1


def pushed(prompt, token_ids):
    reader = prompt.new_reader()
    return [reader.push(token_id).text for token_id in token_ids]


def test_smollms_recorded_prompts_and_replies():
    recorded = json.loads(RECORDING.with_name("smollm2-135m-instruct.json").read_text())
    folder = snapshot_download(recorded["model"], allow_patterns="tokenizer*")
    model = TextModel.load(Path(folder), DecoderSettings(), [2])
    for case in recorded["chats"] + recorded["completions"]:
        prompt = prepare(model, case.get("messages") or case["prompt"])
        assert prompt.token_ids == case["prompt_ids"]
        assert read(prompt, case["output_ids"]).text == case["text"]


def test_an_emoji_waits_for_its_last_byte():
    assert pushed(prepare(text_model()), byte_ids("a🙂")) == ["a", "", "", "", "🙂"]


def test_half_an_emoji_is_dropped_at_a_limit_and_marked_if_the_model_left_it():
    prompt, token_ids = prepare(text_model()), byte_ids("a🙂")[:3]
    assert read(prompt, token_ids, truncated=True).text == "a"
    assert read(prompt, token_ids).text == "a\ufffd"


@given(st.lists(st.integers(3, text_model().tokenizer.vocab_size - 2)))
def test_any_tokens_read_as_the_tokenizer_decodes_them(token_ids):
    model = text_model()
    assert read(prepare(model), token_ids).text == model.tokenizer.decode(token_ids)


@pytest.mark.parametrize("name", ["sentencepiece", "metaspace"])
def test_sentencepiece_keeps_every_space_and_the_first_too(name):
    model = text_model(name)
    token_ids = model.tokenizer.encode("the  word é", add_special_tokens=False)
    assert pushed(prepare(model, "one"), token_ids) == [" the", " ", " word", " ", "", "é"]


def test_a_stop_may_begin_and_end_inside_tokens():
    model = text_model()
    token_ids = model.tokenizer.encode(" one that will do")
    assert read(prepare(model, stop="at wi"), token_ids) == Reply(" one th", stop="at wi")
    including = prepare(model, stop="at wi", include_stop_str_in_output=True)
    assert read(including, token_ids).text == " one that wi"


def test_the_most_stops_that_a_request_may_have():
    prompt = prepare(text_model(), stop=[f"{n:03}{'x' * 1000}" for n in range(255)] + ["25!"])
    assert read(prompt, byte_ids("254x 25! no")) == Reply("254x ", stop="25!")


@pytest.mark.parametrize(
    ("options", "reply"),
    [
        ({}, Reply("ab")),
        ({"skip_special_tokens": False}, Reply("a<|im_start|>b")),
        ({"stop": "<|im_start|>"}, Reply("a", stop="<|im_start|>")),
        ({"stop": "|>b"}, Reply("a", stop="|>b")),
        ({"stop": ["ab", "a<|im_start|>c"]}, Reply("ab")),
    ],
)
def test_stops_match_before_special_tokens_are_left_out(options, reply):
    token_ids = [*byte_ids("a"), IM_START, *byte_ids("b")]
    assert read(prepare(text_model(), **options), token_ids) == reply


def test_a_stop_that_is_completed_too_early_is_passed_by():
    reader = prepare(text_model(), stop="ab").new_reader()
    pieces = [reader.push(token_id, n >= 3) for n, token_id in enumerate(byte_ids("abab"))]
    assert [(piece.text, piece.stop) for piece in pieces] == [
        ("", None),
        ("ab", None),
        ("", None),
        ("", "ab"),
    ]
