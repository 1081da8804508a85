import pytest

from despina.errors import ErrorCode, RequestError
from despina.protocol.options import GenerationOptions
from despina.text.prompts import PromptEncoder
from tests.support.text import HELLO, prepare, prompt_text, text_model
from tests.support.text_cases import LLAMA, WEATHER

BOS = 0


@pytest.mark.parametrize("prompt", [HELLO, "hello", "<|endoftext|>hello"])
@pytest.mark.parametrize("system_prompt", [None, "be good"])
def test_there_is_one_bos(prompt, system_prompt):
    token_ids = prepare(text_model("sentencepiece", LLAMA), prompt, system_prompt).token_ids
    assert (token_ids[0], token_ids.count(BOS)) == (BOS, 1)


def test_token_ids_are_untouched_and_bos_can_be_turned_off():
    model = text_model("sentencepiece")
    assert prepare(model, [7, 8]).token_ids == [7, 8]
    assert BOS not in prepare(model, "hello", add_special_tokens=False).token_ids


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([5, 100_000], {}, "token id 100000"),
        ("a", {"end_think_token_ids": [100_000]}, "end_think_token_ids holds"),
        ("a", {"tools": [WEATHER]}, "tools needs messages"),
        ("a", {"tool_choice": "required"}, "tool_choice needs messages"),
        ("a", {"chat_template_kwargs": {"a": 1}}, "chat_template_kwargs needs messages"),
        ("a", {"continue_final_message": True}, "continue_final_message needs messages"),
        (HELLO, {"chat_template_kwargs": {"x": "\ud800"}}, "surrogate"),
    ],
)
def test_a_prompt_that_cannot_be_served_is_refused(prompt, options, message):
    with pytest.raises(RequestError, match=message):
        prepare(text_model(template="{{ x }}"), prompt, **options)


@pytest.mark.parametrize("as_prompt", [str, lambda text: [{"role": "user", "content": text}]])
def test_a_huge_prompt_is_refused_unless_it_may_be_truncated(as_prompt):
    model, text = text_model(), " the" * 500_000 + " end"
    with pytest.raises(RequestError, match=r"at least \d+ .* context length is 8192") as refusal:
        prepare(model, as_prompt(text))
    assert refusal.value.code == ErrorCode.CONTEXT_LENGTH_EXCEEDED
    kept = prepare(model, as_prompt(text), truncate_prompt_tokens=-1).token_ids
    assert kept[-8192:] == prepare(model, as_prompt(text[-50_000:])).token_ids[-8192:]


def test_a_text_far_over_a_long_context_is_refused_before_all_of_it_is_counted():
    tokenizer, text = text_model().tokenizer, "x" * 2_000_000
    encoder = PromptEncoder(tokenizer, GenerationOptions(), max_tokens=600_000)
    with pytest.raises(RequestError, match=r"at least 104\d{4} tokens"):
        encoder.encode_raw(text, None)
    assert len(encoder.encode_raw(text[:599_000], None)) in (599_000, 599_001)


@pytest.mark.parametrize("ending", [None, "the end", "<|im_end|>"])
def test_truncation_never_tokenizes_much_more_than_it_keeps(monkeypatch, ending):
    model, text = text_model(), "abcdefg" * 300_000
    monkeypatch.setattr(model.tokenizer, "longest_token_chars", 1000)

    def tokens(text):
        said = [{"role": "user", "content": each} for each in ("a", text, ending)]
        return prepare(model, said if ending else text, truncate_prompt_tokens=-1).token_ids

    kept = tokens(text)
    assert len(kept) < 2**19 + 100
    assert kept[-8192:] == tokens(text[-10_000:])[-8192:]


def test_a_task_prompt_comes_first_and_begins_with_a_prefix_that_can_be_kept():
    model = text_model()
    raw, chat = model.task_prefixes("be good")
    assert prompt_text(model, " now", "be good") == "be good now"
    assert prepare(model, " now", "be good").token_ids[: len(raw)] == raw
    assert prepare(model, HELLO, "be good").token_ids[: len(chat)] == chat
    assert "system\nbe good<|im_end|>" in model.tokenizer.decode(chat, False)
    with_own = [{"role": "system", "content": "be brief"}, *HELLO]
    assert "system\nbe good\n\nbe brief<|im_end|>" in prompt_text(model, with_own, "be good")
