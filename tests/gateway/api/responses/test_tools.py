"""Every kind of tool that a Responses client runs, through the SDK and back."""

import logging

import pytest

from despina_gateway.api.responses.request import ResponseRequest
from tests.support.wire import CLOCK, WEATHER, user

HOSTED = [{"type": "web_search"}, {"type": "mcp", "server_label": "x"}, {"type": "tool_search"}]
SKY = {
    "type": "namespace",
    "name": "sky",
    "description": "Air",
    "tools": [{"type": "function", **WEATHER}],
}
EXIT = {"stdout": "/hello", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}

#: By cue: the tool, what its call must have, and a result that is the next cue.
KINDS = {
    "/weather": (
        SKY,
        {"type": "function_call", "name": "weather", "namespace": "sky"},
        {"type": "function_call_output", "output": "/hello"},
    ),
    "/patch": (
        {"type": "custom", "name": "patch"},
        {"type": "custom_tool_call", "name": "patch", "input": '+ "é"\n'},
        {"type": "custom_tool_call_output", "output": "/hello"},
    ),
    "/shell": (
        {"type": "shell"},
        {"type": "shell_call", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "output": [EXIT]},
    ),
    "/exec": (
        {"type": "local_shell"},
        {"type": "local_shell_call", "action": {"type": "exec", "command": ["ls"], "env": {}}},
        {"type": "local_shell_call_output", "output": "/hello"},
    ),
    "/apply": (
        {"type": "apply_patch"},
        {
            "type": "apply_patch_call",
            "operation": {"type": "create_file", "path": "a", "diff": "+b"},
        },
        {"type": "apply_patch_call_output", "status": "completed", "output": "/hello"},
    ),
    "/search": (
        {"type": "tool_search", "execution": "client"},
        {"type": "tool_search_call", "execution": "client", "arguments": {"query": "sky"}},
        {"type": "tool_search_output", "tools": [{"type": "function", "name": "/hello"}]},
    ),
    "/look": (
        {"type": "computer"},
        {"type": "computer_call", "actions": [{"type": "screenshot"}]},
        None,
    ),
}


@pytest.mark.parametrize("cue", KINDS)
def test_a_call_has_its_own_item_and_its_result_reaches_the_model(scripted, cue):
    tool, expected, result = KINDS[cue]
    fields = {"model": "scripted", "temperature": 0, "tools": [*HOSTED, tool]}
    events = list(scripted.responses.create(input=cue, stream=True, **fields))
    response = events[-1].response
    [call] = response.output
    item = call.model_dump(exclude_unset=True)
    assert item | expected == item
    if cue == "/patch":
        deltas = [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"]
        assert len(deltas) > 1 and "".join(deltas) == call.input

    if result:
        result = result | {"call_id": call.call_id}
        stored = scripted.responses.create(
            input=[result], previous_response_id=response.id, **fields
        )
        replayed = scripted.responses.create(input=[*user(cue), item, result], **fields)
        assert stored.output_text == replayed.output_text == "Hello there."
        assert stored.usage.input_tokens == replayed.usage.input_tokens


def call_of(**fields):
    body = ResponseRequest.model_validate({"input": "Hi"} | fields)
    return body.call(body.input)[0]


def shown(**fields):
    return [tool.function.name for tool in call_of(**fields).options.tools]


def test_hosted_tools_are_left_out_with_one_log_line(caplog):
    with caplog.at_level(logging.INFO, "despina_gateway"):
        assert shown(tools=[*HOSTED, {"type": "function", **CLOCK}]) == ["clock"]
    [line] = caplog.messages
    assert "'web_search'" in line


def test_tools_of_one_name_are_told_apart():
    tools = [
        {"type": "function", **WEATHER},
        SKY,
        {"type": "function", "name": "shell"},
        {"type": "shell"},
    ]
    assert shown(tools=tools) == ["weather", "sky__weather", "shell", "builtin__shell"]
    call = {"type": "function_call", "call_id": "1", "name": "weather", "namespace": "sky"}
    request = call_of(tools=tools, input=[call], tool_choice={"type": "shell"})
    assert request.messages[0].tool_calls[0].function.name == "sky__weather"
    assert request.options.tool_choice.function.name == "builtin__shell"


def test_a_deferred_tool_is_hidden_only_while_a_search_could_find_it():
    deferred = {"type": "function", "defer_loading": True, **CLOCK}
    tools = [deferred, {"type": "tool_search", "execution": "client"}]
    found = {"type": "tool_search_output", "call_id": "1", "tools": [deferred]}
    assert shown(tools=[deferred]) == ["clock"]
    assert shown(tools=tools) == ["tool_search"]
    assert shown(tools=tools, input=[found]) == ["tool_search", "clock"]


def test_replayed_hosted_calls_and_text_files_are_read_as_text():
    search = {"type": "web_search_call", "id": "ws_1", "action": {"query": "tides"}}
    file = {"type": "input_file", "filename": "a.txt", "file_data": "data:text/plain;base64,aGk="}
    searched, asked = call_of(input=[search, *user([file])]).messages
    assert "tides" in searched.content and asked.content == "a.txt\nhi"
