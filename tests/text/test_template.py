import json

import pytest

from despina.errors import RequestError, SetupError
from despina.settings import DecoderSettings
from despina.text import TextModel
from tests.support.text import prepare, prompt_text, text_model
from tests.support.text_cases import HERMES, WEATHER, write_folder


def load(folder, **settings):
    return TextModel.load(folder, DecoderSettings(**settings), [2])


def test_each_place_for_a_template_wins_over_the_one_before(tmp_path):
    write_folder(tmp_path, "bytes", "config")
    assert prompt_text(load(tmp_path)) == "config"
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "json"}))
    assert prompt_text(load(tmp_path)) == "json"
    (tmp_path / "chat_template.jinja").write_text("jinja é", encoding="utf-8")
    assert prompt_text(load(tmp_path)) == "jinja é"
    (tmp_path / "mine").write_text("file")
    assert prompt_text(load(tmp_path, chat_template=str(tmp_path / "mine"))) == "file"
    assert prompt_text(load(tmp_path, chat_template="{{ 'flag' }}" * 500)) == "flag" * 500


@pytest.mark.parametrize("in_files", [False, True])
def test_a_template_named_tool_use_serves_requests_with_tools(tmp_path, in_files):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": HERMES}]
    write_folder(tmp_path, "bytes", None if in_files else named)
    if in_files:
        (tmp_path / "chat_template.jinja").write_text("plain")
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text(HERMES)
    model = load(tmp_path)
    assert prompt_text(model) == "plain"
    assert json.dumps([WEATHER], ensure_ascii=False) in prompt_text(model, tools=[WEATHER])


def test_a_model_without_a_template_takes_only_raw_prompts():
    model = text_model(template=None)
    assert not model.has_chat_template
    assert prompt_text(model, "hello") == "hello"
    with pytest.raises(RequestError, match="--chat-template"):
        prepare(model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"chat_template": "missing.jinja"}, "neither a file nor"),
        ({"chat_template": "\n{% for %}"}, "error on line 2"),
        ({"chat_template": "{{ 1 | no_such_filter }}"}, "no_such_filter"),
        ({"tool_call_parser": "nope"}, "--tool-call-parser 'nope'.*hermes"),
        ({"reasoning_parser": "nope"}, "--reasoning-parser 'nope'.*qwen3"),
        ({"default_chat_template_kwargs": {"messages": []}}, "cannot set 'messages'"),
    ],
)
def test_bad_settings_stop_the_start(tmp_path, settings, message):
    with pytest.raises(SetupError, match=message):
        load(write_folder(tmp_path, "bytes", HERMES), **settings)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
    ],
)
def test_a_template_that_fails_or_leaves_the_sandbox_is_the_requests_error(template, message):
    with pytest.raises(RequestError, match=message):
        prepare(text_model(template=template))
