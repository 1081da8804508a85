import pytest
from hypothesis import given
from hypothesis import strategies as st

from despina.text.thinking import Thinking, ThoughtSplitter
from tests.support.text import (
    HELLO,
    Reply,
    allows,
    byte_ids,
    prepare,
    prompt_text,
    read,
    read_cut,
    text_model,
)
from tests.support.text_cases import HERMES, PLAIN, WEATHER

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
OFF, OFF_TEXT = {"enable_thinking": False}, '{"enable_thinking": false}'
YES_OR_NO = {"choice": ["yes", "no"]}


@pytest.fixture(params=["bytes", "marked"])
def model(request):
    """The think tags are several tokens in one, and single tokens in the other."""
    return text_model(request.param, HERMES)


@pytest.mark.parametrize(
    ("thinking", "text", "reply"),
    [
        (None, "<think>hm</think>\n\nyes", Reply("yes", "hm")),
        (None, "\n<think>hm</think> yes</think>", Reply(" yes</think>", "hm")),
        (None, "<think>cut short</th", Reply("", "cut short</th")),
        (None, "<thin", Reply("<thin")),
        (None, "say <think>", Reply("say <think>")),
        ("open", "hm</think>\nyes", Reply("yes", "hm")),
        ("open", "<think>hm</think>yes", Reply("yes", "hm")),
        ("off", "<think>yes", Reply("<think>yes")),
    ],
)
def test_a_think_block_goes_to_the_reasoning(model, thinking, text, reply):
    prompt = prepare(model, chat_template_kwargs={"thinking": thinking})
    assert starts_thinking(prompt) == (thinking == "open")
    assert read(prompt, model.tokenizer.encode(text)) == reply


@given(st.lists(st.sampled_from(["<think>", "<", "think>", "</", "\n", " ", "a"])), st.booleans())
def test_where_tokens_end_makes_no_difference(tokens, is_open):
    def split(texts):
        splitter = ThoughtSplitter(Thinking("<think>", "</think>", is_open))
        pieces = [*map(splitter.push, texts), splitter.flush()]
        return ["".join(column) for column in zip(*pieces, strict=True)]

    assert split(tokens) == split(["".join(tokens)]) == split("".join(tokens))


def starts_thinking(prompt):
    return prompt.new_thought_follower()([])


@pytest.mark.parametrize(
    ("text", "is_thinking"),
    [(" <think>a", True), ("<think>a. </think>b", False), ("say <think>", False)],
)
def test_the_budget_sees_a_tag_however_its_tokens_spell_it(text, is_thinking):
    model = text_model("marked", HERMES)
    by_character = [each for char in text for each in model.tokenizer.encode(char)]
    for token_ids in (model.tokenizer.encode(text), by_character):
        assert prepare(model).new_thought_follower()(token_ids) == is_thinking


def test_reasoning_streams_and_is_counted():
    model = text_model("marked", HERMES)
    reader = prepare(model).new_reader()
    pieces = [reader.push(i) for i in model.tokenizer.encode("<think> if not</think> that")]
    assert [piece.reasoning for piece in pieces] == ["", " if", " not", "", ""]
    assert reader.reasoning_tokens == 4


def test_a_raw_prompt_or_a_model_that_does_not_think_has_no_reasoning():
    text = "<think>a</think>b"
    assert read(prepare(text_model(template=HERMES), "raw"), byte_ids(text)) == Reply(text)
    for model in text_model(), text_model(template=HERMES, reasoning_parser="none"):
        assert read(prepare(model), byte_ids(text)) == Reply(text)
        assert prepare(model).end_think_token_ids == []


def test_the_parser_can_be_named():
    prompt = prepare(text_model(reasoning_parser="mistral"))
    assert read(prompt, byte_ids("[THINK]a[/THINK]b")) == Reply("b", "a")
    assert prompt.new_thought_follower()(byte_ids("[THINK]"))
    assert prompt.end_think_token_ids == byte_ids("[/THINK]")


def test_a_continued_message_may_be_inside_its_think_block(model):
    messages = [*HELLO, {"role": "assistant", "content": "<think>so"}]
    assert starts_thinking(prepare(model, messages, continue_final_message=True))


@pytest.mark.parametrize("end_ids", [byte_ids("\nDONE\n"), [1], [*byte_ids("\n!"), 1]])
def test_a_caller_can_say_which_tokens_end_the_thinking(end_ids):
    model = text_model()
    options = {"in_think_mode": True, "end_think_token_ids": end_ids}
    prompt = prepare(model, "raw", structured_outputs=YES_OR_NO, **options)
    token_ids = [*byte_ids("hm"), *end_ids, *byte_ids("no")]
    assert (starts_thinking(prompt), prompt.end_think_token_ids) == (True, end_ids)
    assert allows(model, prompt, token_ids)
    reply = read(prompt, token_ids)
    assert (reply.reasoning.strip(), reply.text) == ("hm", "no")


@pytest.mark.parametrize(
    ("thinking", "good", "bad"),
    [
        (None, ["yes", "<think>é\nmaybe</think>\n\nno"], ["<think>hm", "<think></think>maybe"]),
        ("open", ["maybe</think>yes"], ["yes", "hm</think>\n\n\nyes"]),
        ("off", ["yes"], ["<think></think>yes"]),
    ],
)
def test_a_grammar_starts_after_the_think_block(model, thinking, good, bad):
    options = {"chat_template_kwargs": {"thinking": thinking}, "structured_outputs": YES_OR_NO}
    prompt = prepare(model, **options)
    assert [text for text in good + bad if allows(model, prompt, text)] == good


def test_a_budget_may_end_the_thinking_in_the_middle_of_a_character(model):
    prompt = prepare(model, in_think_mode=True, structured_outputs=YES_OR_NO)
    token_ids = [*byte_ids("🙂")[:2], *prompt.end_think_token_ids, *byte_ids("no")]
    assert allows(model, prompt, token_ids)
    assert read(prompt, token_ids) == Reply("no", "\ufffd")


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_call_that_is_only_thought_about_is_not_made(model, tool_choice):
    prompt = prepare(model, tools=[WEATHER], tool_choice=tool_choice)
    text = f"<think><tool_call> hm</think>\n\n{CALL}"
    assert allows(model, prompt, text)
    assert read(prompt, model.tokenizer.encode(text)) == Reply(
        "", "<tool_call> hm", [["weather", '{"city": "Oslo"}']]
    )


SWITCHED = PLAIN + "{% if thinking %}Use <think>.{% endif %}"
UNSWITCHED = PLAIN + "{% if messages[0].x %}{% set thinking = 1 %}{% endif %}{{ thinking }}<think>"


def test_a_templates_own_switch_is_found():
    def text(template, **variables):
        return prompt_text(text_model(template=template), chat_template_kwargs=variables)

    assert text(SWITCHED, enable_thinking=True) == text(SWITCHED, thinking=True) != text(SWITCHED)
    assert text(SWITCHED, enable_thinking=True, thinking=False) == text(SWITCHED)
    assert text(UNSWITCHED, enable_thinking=True) == text(UNSWITCHED)


@pytest.mark.parametrize(
    ("server", "own", "budget"),
    [
        ("{}", {}, None),
        ("{}", OFF, 0),
        (OFF_TEXT, {}, 0),
        (OFF_TEXT, {"enable_thinking": True}, None),
    ],
)
def test_without_a_switch_the_block_is_closed_at_once(server, own, budget):
    model = text_model(template=UNSWITCHED, default_chat_template_kwargs=server)
    assert prepare(model, chat_template_kwargs=own).thinking_budget == budget


def test_a_raw_prompt_may_say_that_it_wants_no_thinking(model):
    assert prompt_text(model, "a", chat_template_kwargs=OFF) == prompt_text(model, "a")


@pytest.mark.parametrize(
    ("stop", "reply"),
    [
        ("Observation", Reply("Act. ", "An Observation\n", stop="Observation")),
        ("\n", Reply("Act. Observation: no", "An Observation\n")),
        ("</think>", Reply("", "An Observation\n", stop="</think>")),
    ],
)
@given(cuts=st.sets(st.integers(0, 60)))
def test_a_stop_is_for_the_answer_unless_it_names_the_tag(stop, reply, cuts):
    prompt = prepare(text_model("marked", HERMES), stop=stop)
    text = "<think>An Observation\n</think>\n\nAct. Observation: no"
    assert read_cut(prompt, text, cuts) == reply


@pytest.mark.parametrize(
    ("answer", "shown"),
    [("<response>a < b</response>", "a < b"), ("a </response>",) * 2, ("<resp",) * 2],
)
@given(cuts=st.sets(st.integers(0, 50)))
def test_granites_tags_around_the_answer_are_not_shown(answer, shown, cuts):
    prompt = prepare(text_model("marked", HERMES + "{# <response> #}"))
    assert read_cut(prompt, f"<think>hm</think>{answer}", cuts) == Reply(shown, "hm")
