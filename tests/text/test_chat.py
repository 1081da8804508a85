import json

import pytest

from despina.errors import RequestError
from tests.support.text import HELLO, prepare, prompt_text, recording, text_model
from tests.support.text_cases import CHATS, HERMES, MISTRAL, ROUND_TRIP, WEATHER

ROLES = "{% for m in messages %}[{{ m.role }}: {{ m.content }}]{% endfor %}"


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


@pytest.mark.parametrize("name", CHATS)
def test_conversations_are_encoded_as_in_transformers(name):
    tokenizer, template, messages, arguments = CHATS[name]
    own = ("tools", "add_generation_prompt", "continue_final_message")
    options = {key: value for key, value in arguments.items() if key in own}
    variables = {key: value for key, value in arguments.items() if key not in own}
    model = text_model(tokenizer, template)
    prompt = prepare(model, messages, chat_template_kwargs=variables, **options)
    assert prompt.token_ids == recording()["chats"][name]


def test_a_developer_is_the_system_unless_the_template_knows_the_role():
    messages = turns(("system", "a"), ("developer", "b"), ("user", "c"))
    assert prompt_text(text_model(template=ROLES), messages) == "[system: a\n\nb][user: c]"
    knowing = text_model(template=ROLES + "{% if messages[0].role == 'developer' %}{% endif %}")
    assert prompt_text(knowing, messages) == "[system: a][developer: b][user: c]"


def test_instructions_join_the_users_message_if_the_template_refuses_a_system_role():
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No') }}{% endif %}"
    messages = turns(("system", "a"), ("user", "b"), ("assistant", "c"), ("user", "d"))
    text = prompt_text(text_model(template=refusal + ROLES), messages)
    assert text == "[user: a\n\nb][assistant: c][user: d]"


@pytest.mark.parametrize(
    ("arguments", "rendered"),
    [
        ('{"city": "Oslo"}', '{"city": "Oslo"}'),
        ('{"city": "Os', '{"city": "Os"}'),
        ('{"ci', "{}"),
        ("", "{}"),
        ("[not json", "{}"),
    ],
)
def test_any_earlier_call_is_accepted_back(arguments, rendered):
    call = {"id": "1", "function": {"name": "weather", "arguments": arguments}}
    messages = [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call]}]
    text = prompt_text(text_model(template=HERMES), messages)
    assert f'assistant\n<tool_call>\n{{"name": "weather", "arguments": {rendered}}}\n' in text


def test_another_servers_call_ids_are_shortened_for_mistral():
    messages = json.loads(json.dumps(ROUND_TRIP).replace("abcDEF123", "call_from_elsewhere"))
    text = prompt_text(text_model("marked", MISTRAL), messages, tools=[WEATHER])
    short = text.partition('"id": "')[2][:9]
    assert short.isalnum()
    assert f"result {short} rain" in text


def test_tool_choice_none_keeps_the_tools_out_of_the_prompt():
    model = text_model(template=HERMES)
    assert prompt_text(model, tools=[WEATHER], tool_choice="none") == prompt_text(model)


def test_a_requests_variables_win_over_the_servers():
    model = text_model(template="{{ a }}{{ b }}", default_chat_template_kwargs='{"a": 1, "b": 2}')
    assert prompt_text(model, chat_template_kwargs={"b": 3}) == "13"


@pytest.mark.parametrize("name", ["messages", "tools", "eos_token", "raise_exception"])
def test_variables_cannot_replace_what_the_server_sets(name):
    with pytest.raises(RequestError, match=f"cannot set '{name}'"):
        prepare(text_model(), chat_template_kwargs={name: "x"})


def test_a_message_cannot_be_both_continued_and_followed_by_a_header():
    assert prompt_text(text_model(), continue_final_message=True).endswith("user\nhello")
    with pytest.raises(RequestError, match="cannot both be true"):
        prepare(text_model(), continue_final_message=True, add_generation_prompt=True)


#: As Mistral's: after one system message, the user and the assistant's text take turns.
ALTERNATING = """\
{% set rest = messages[1:] if messages[0].role == 'system' else messages %}
{% for m in rest if m.role != 'tool' and not m.tool_calls %}
{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('No') }}{% endif %}
{% endfor %}"""
SYSTEM, USER, ASSISTANT = "system", "user", "assistant"


@pytest.mark.parametrize(
    ("roles", "text"),
    [
        ((USER, USER, USER), "[user: a\n\nb\n\nc]"),
        ((SYSTEM, SYSTEM, USER), "[system: a\n\nb][user: c]"),
        ((USER, ASSISTANT, SYSTEM, USER), "[user: a][assistant: b][user: c\n\nd]"),
        ((USER, "developer"), "[user: a\n\nb]"),
        ((USER, ASSISTANT, ASSISTANT, USER), "[user: a][assistant: b\n\nc][user: d]"),
        ((SYSTEM, ASSISTANT, USER), "[system: a][user: ][assistant: b][user: c]"),
    ],
)
def test_turns_are_merged_until_the_template_takes_them(roles, text):
    messages = turns(*zip(roles, "abcd", strict=False))
    assert prompt_text(text_model(template=ALTERNATING + ROLES), messages) == text
    assert prompt_text(text_model(template=ROLES), messages).count("[") == len(roles)


def test_a_user_may_speak_right_after_a_result():
    messages = [*ROUND_TRIP, *turns((USER, "stop"))]
    text = prompt_text(text_model(template=ALTERNATING + HERMES), messages, tools=[WEATHER])
    assert "tool\nrain\n\nstop" in text


def test_a_late_system_message_reaches_a_template_that_would_drop_it():
    template = ROLES.replace(
        "messages", "messages if m.role != 'system' or m is sameas messages[0]"
    )
    messages = turns((SYSTEM, "a"), (SYSTEM, "b"), (USER, "c"), (SYSTEM, "d"))
    text = prompt_text(text_model(template=template), messages)
    assert text == "[system: a\n\nb][user: c][user: d]"


def test_documents_are_shown_or_refused():
    given = {"chat_template_kwargs": {"documents": [{"text": "a fact"}]}}
    assert "a fact" in prompt_text(text_model(template="{{ documents }}" + ROLES), **given)
    with pytest.raises(RequestError, match="ignores documents") as refusal:
        prepare(text_model(template=ROLES), **given)
    assert refusal.value.param == "documents"
