import json

import jsonschema
import pytest

from tests.support.text import HELLO, byte_ids, prepare, prompt_text, read, text_model
from tests.support.text_cases import HERMES, PLAIN, ROUND_TRIP, WEATHER

#: Lists the tools, but writes calls in a format that we cannot read.
UNKNOWN_FORMAT = "{% if tools %}NATIVE {{ tools }}{% endif %}" + PLAIN

ALTERNATING = """\
{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}
{{ raise_exception('Roles must alternate') }}{% endif %}{{ m.content }}
{% endfor %}"""


@pytest.mark.parametrize("template", [PLAIN, UNKNOWN_FORMAT, ALTERNATING], ids=range(3))
def test_tools_calls_and_results_all_reach_a_template_that_knows_none(template):
    messages = [{"role": "system", "content": "Be kind."}, *ROUND_TRIP, ROUND_TRIP[-1]]
    text = prompt_text(text_model(template=template), messages, tools=[WEATHER])
    assert "Be kind.\n\nYou are a helpful assistant with these tools" in text
    assert json.dumps(WEATHER["function"], ensure_ascii=False) in text
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>' in text
    assert "weather returned: rain\nweather returned: rain" in text
    assert "NATIVE" not in text


def test_tools_reach_a_template_that_drops_system_messages():
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    assert "with these tools" in prompt_text(text_model(template=template), tools=[WEATHER])


def test_a_later_turn_starts_with_the_earlier_ones_prompt_so_its_prefix_stays_cached():
    first = prepare(text_model(), ROUND_TRIP[:1], tools=[WEATHER]).token_ids
    assert prepare(text_model(), ROUND_TRIP, tools=[WEATHER]).token_ids[: len(first)] == first


@pytest.mark.parametrize("parser", ["auto", "mistral", "llama3_json"])
def test_the_example_is_a_valid_call_in_the_chosen_format(parser):
    properties = {
        "unit": {"enum": ["c", "f"]},
        "days": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "places": {"type": "array", "items": {"type": "string"}},
        "more": {"type": "object", "properties": {"wind": {"type": "boolean"}}},
    }
    schema = {"properties": properties, "required": list(properties)}
    tools = [{"function": {"name": "forecast", "parameters": schema}}]
    model = text_model(tool_call_parser=parser)
    example = prompt_text(model, HELLO, tools=tools).split("assistant\n")[-2]
    [(name, arguments)] = read(prepare(model, tools=tools), byte_ids(example)).calls
    assert name == "forecast"
    jsonschema.validate(json.loads(arguments), schema)


def test_the_reasoning_of_an_earlier_call_is_kept():
    template = "{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}{% endfor %}"
    messages = [ROUND_TRIP[0], ROUND_TRIP[1] | {"reasoning_content": "I ask."}, ROUND_TRIP[2]]
    assert "I ask.<tool_call>" in prompt_text(text_model(template=template), messages)


def test_a_tool_that_the_template_cannot_list_is_described_by_the_fallback():
    picky = (
        "{% for t in tools or [] %}{{ t.function.parameters.properties.x.type + '' }}{% endfor %}"
    )
    text = prompt_text(text_model(template=picky + HERMES), tools=[WEATHER])
    assert "with these tools" in text
