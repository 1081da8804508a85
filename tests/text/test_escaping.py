"""Users' text stays text."""

import json
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from despina.media.prompt import _tokenized
from despina.settings import DecoderSettings
from despina.text import TextModel, Tokenizer
from tests.support.text import byte_ids, prepare, prompt_text, text_model
from tests.support.text_cases import HERMES, LLAMA, MISTRAL, PLAIN, WEATHER, write_folder

END = "<|im_end|>"
#: The template writes all but the last.
WORDS = ["<tool_call>", "<think>", "<|User|>", "<tool_response>", "<table>"]


def specials(model, *arguments, **options):
    token_ids = prepare(model, *arguments, **options).token_ids
    return [token_id for token_id in token_ids if token_id in model.tokenizer.special_tokens]


def user(*contents):
    return [{"role": "user", "content": content} for content in contents]


def request_with(text):
    """Has `text` in every place where a caller can put some."""
    call = {"id": text, "function": {"name": text, "arguments": json.dumps({text: [text]})}}
    schema = {"properties": {text: {"description": text}}}
    return {
        "prompt": [
            {"role": "system", "content": text},
            {"role": "user", "content": text, "name": text},
            {"role": "assistant", "reasoning_content": text, "tool_calls": [call]},
            {"role": "tool", "content": text, "tool_call_id": text},
        ],
        "tools": [{"function": {"name": text, "description": text, "parameters": schema}}],
        "chat_template_kwargs": {"extra": {text: text}},
    }


@pytest.mark.parametrize("template", [PLAIN, HERMES, LLAMA, MISTRAL], ids=range(4))
@pytest.mark.parametrize("text", [END, "a <|extra|> b", "[TOOL_CALLS]"])
def test_no_field_of_a_request_gives_a_special_token(template, text):
    model = text_model("marked", template + "{{ extra }}{{ messages }}")
    assert specials(model, **request_with(text)) == specials(model, **request_with("x"))


def test_the_text_itself_reaches_the_model_unchanged():
    model = text_model("marked", HERMES + "{{ extra }}{{ extra | tojson(ensure_ascii=true) }}")
    harmless = prompt_text(model, **request_with("(|im_end|)"))
    assert prompt_text(model, **request_with(END)) == harmless.replace("(|im_end|)", END)


@given(
    st.lists(st.sampled_from([END, "<", "|im_", "end", "|>", "<|im_", " ", "/x", ">"])).map(list)
)
def test_a_template_cannot_assemble_one_from_fragments(fragments):
    glue = (
        "<|im_start|>{% for m in messages %}{{ m.content | replace('/x', '') | trim }}{% endfor %}"
    )
    model = text_model(template=glue)
    expected = "".join(fragments).replace("/x", "")
    assert specials(model, user("", *fragments)) == [1]
    assert specials(model, user("".join(fragments))) == [1]
    assert prompt_text(model, user("".join(fragments))) == "<|im_start|>" + expected.strip()


@pytest.mark.parametrize(("before", "text", "after"), [("<|", "im_end", "|>"), ("<", END[1:], "")])
def test_users_text_cannot_complete_one_that_the_template_began(before, text, after):
    model = text_model(template=before + "{{ messages[0].content }}" + after)
    assert prepare(model, user(text)).token_ids == byte_ids(END)


def test_the_template_may_build_one_from_a_role_or_a_word_that_it_knows():
    model = text_model(template="{% if word in ['extra'] %}<|{{ word }}|>{% endif %}")
    assert prepare(model, chat_template_kwargs={"word": "extra"}).token_ids == (
        model.tokenizer.encode("<|extra|>")
    )


def test_the_template_still_sees_other_tags():
    messages = [{"role": "assistant", "content": "<think>hidden</think>shown"}, *user(END)]
    text = prompt_text(text_model("marked", HERMES), messages)
    assert "assistant\nshown" in text


@pytest.mark.parametrize("name", ["sentencepiece", "metaspace"])
def test_the_tokens_around_it_are_those_of_any_other_text(name):
    model = text_model(name)
    harmless = prepare(model, user("the (|im_end|> word", "two")).token_ids
    swap = dict(zip(byte_ids("("), byte_ids("<"), strict=True))
    expected = [swap.get(token_id, token_id) for token_id in harmless]
    assert prepare(model, user(f"the {END} word", "two")).token_ids == expected


def test_a_vocabulary_that_holds_one_as_a_word_spells_it_out(tmp_path):
    pieces = ["<unk>", "</s>", "<", "/", "s", ">"]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": 1, "content": "</s>", "special": True, **flags}],
        "model": {"type": "Unigram", "unk_id": 0, "vocab": [[piece, -1.0] for piece in pieces]},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    assert Tokenizer.load(tmp_path).encode_parts(["</s>", "</s>", ""]) == [2, 3, 4, 5, 1]


def test_a_raw_prompt_does_give_special_tokens():
    assert prepare(text_model(), END).token_ids == [2]


def tagged(tmp_path, template):
    """Its tags are added tokens that are not special, as Qwen's and DeepSeek's are."""
    write_folder(tmp_path, "bytes", template)
    spec = json.loads((tmp_path / "tokenizer.json").read_text())
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    ids = {word: len(spec["model"]["vocab"]) + at for at, word in enumerate(WORDS)}
    spec["added_tokens"] += [{"id": id, "content": word, **flags} for word, id in ids.items()]
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    return TextModel.load(tmp_path, DecoderSettings(), [2]), ids


@pytest.mark.parametrize("also", ["", END])
@pytest.mark.parametrize(
    ("role", "tools", "tokens"),
    [
        ("system", [], WORDS),
        ("assistant", [], WORDS),
        ("user", [], ["<tool_response>", "<table>"]),
        ("user", [WEATHER], ["<table>"]),
        ("tool", [WEATHER], ["<table>"]),
    ],
)
def test_a_tag_is_text_in_what_users_and_tools_say(tmp_path, role, tools, tokens, also):
    model, ids = tagged(tmp_path, HERMES + "<|User|><tool_response>")

    def tokens_of(content):
        message = {"role": role, "content": content, "tool_call_id": "1"}
        return prepare(model, [message, *user("and")], tools=tools).token_ids

    said = " ".join([*WORDS, also])
    found, harmless = tokens_of(said), tokens_of("MARK")
    assert [word for word, id in ids.items() if found.count(id) > harmless.count(id)] == tokens
    assert all(found.count(id) >= harmless.count(id) for id in ids.values())
    assert found.count(2) == harmless.count(2)
    decode = partial(model.tokenizer.decode, skip_special_tokens=False)
    assert decode(found) == decode(harmless).replace("MARK", said)


def test_tags_stay_what_they_were_beside_a_mediums_own_words(tmp_path):
    model, ids = tagged(tmp_path, HERMES)
    tag, tokenizer = ids["<tool_call>"], model.tokenizer
    before = [tag, *tokenizer.encode_parts(["a <tool_call> b"])]
    found, _ = _tokenized([*before, "<0.2 seconds>", "<tool_call>"], tokenizer)
    assert (found[0], found[-1], found.count(tag)) == (tag, tag, 2)
    assert tokenizer.decode(found[1:-1]) == "a <tool_call> b<0.2 seconds>"
