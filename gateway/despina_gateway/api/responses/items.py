"""The items of a Responses conversation, and the chat messages that they amount to."""

import json
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from despina.errors import explain, invalid
from despina.protocol.limits import MAX_TOOLS
from despina.protocol.messages import Content, FunctionCall, Input, Message, MixedContent, ToolCall
from despina_gateway.api.responses.built_ins import BUILT_INS
from despina_gateway.api.responses.tools import ResponseTool, ResponseTools, Toolset
from despina_gateway.translation.blocks import readable

_CHAT_PART_TYPES = {
    "reasoning_text": "text",
    "summary_text": "text",
    "input_image": "image_url",
    "computer_screenshot": "image_url",
}
#: Items that ask something of the server, which it cannot do.
_UNSUPPORTED = {
    "compaction": "only OpenAI can read its content, so send the conversation itself",
    "compaction_trigger": "set 'truncation' to auto, or shorten the conversation yourself",
    "configuration_update": "send the settings with the request",
}


def _as_chat_part(part: Any) -> Any:
    match part:
        case {"type": str(kind)} if kind in _CHAT_PART_TYPES:
            return part | {"type": _CHAT_PART_TYPES[kind]}
        case {"type": "input_file"}:
            return {"type": "file", "file": part}
        case {"stdout": _, "outcome": _}:
            return readable(part)
    return part


def _as_chat_parts(content: Any) -> Any:
    parts = [content] if isinstance(content, dict) else content
    return [_as_chat_part(part) for part in parts] if isinstance(parts, list) else content


Parts = Annotated[Content, BeforeValidator(_as_chat_parts)]
MixedParts = Annotated[MixedContent, BeforeValidator(_as_chat_parts)]


class MessageInput(Input):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: MixedParts = ""


class ReasoningInput(Input):
    type: Literal["reasoning"]
    content: Parts = ""
    summary: Parts = ""


class NamedCallInput(Input):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = Field("", description="A custom tool's, in place of `arguments`.")

    def as_call(self, toolset: Toolset) -> ToolCall:
        is_custom = self.type == "custom_tool_call"
        kind = "custom" if is_custom else "function"
        name = toolset.function_name(kind, self.name, self.namespace) or self.name
        arguments = {"input": self.input} if is_custom else self.arguments
        return ToolCall(id=self.call_id, function=FunctionCall(name=name, arguments=arguments))


class BuiltInCallInput(Input):
    model_config = ConfigDict(extra="allow")

    type: Literal[
        "local_shell_call", "shell_call", "apply_patch_call", "tool_search_call", "computer_call"
    ]
    id: str = ""
    call_id: str = ""

    def as_call(self, toolset: Toolset) -> ToolCall:
        kind, members = BUILT_INS[self.type.removesuffix("_call")], self.model_extra or {}
        name = toolset.function_name(kind.name, None, None) or kind.name
        arguments = kind.arguments_of(members)
        return ToolCall(
            id=self.call_id or self.id, function=FunctionCall(name=name, arguments=arguments)
        )


class ResultInput(Input):
    type: Literal[
        "function_call_output",
        "custom_tool_call_output",
        "local_shell_call_output",
        "shell_call_output",
        "apply_patch_call_output",
        "computer_call_output",
        "tool_search_output",
    ]
    id: str = Field("", description="A local shell's result has this in place of `call_id`.")
    call_id: str = ""
    output: MixedParts = ""
    status: str = ""
    tools: ResponseTools = Field([], description="Those that a search has found.")

    def as_message(self) -> Message:
        content = self.output
        if self.type == "tool_search_output":
            names = [each.name for tool in self.tools for each in tool.tools or [tool]]
            content = json.dumps({"found": names}, ensure_ascii=False)
        elif self.type == "apply_patch_call_output" and isinstance(content, str):
            content = f"{self.status}\n{content}".strip()
        return Message(role="tool", content=content, tool_call_id=self.call_id or self.id)


class AddedTools(Input):
    type: Literal["additional_tools"]
    tools: ResponseTools = Field([])


class HostedInput(Input):
    """What another server did in an earlier turn. The model reads it as text of its own."""

    model_config = ConfigDict(extra="allow")

    type: Literal[
        "web_search_call",
        "file_search_call",
        "code_interpreter_call",
        "image_generation_call",
        "mcp_call",
        "mcp_list_tools",
        "mcp_approval_request",
        "mcp_approval_response",
        "program",
        "program_output",
        "clock_call",
        "clock_call_output",
        "current_time_reminder",
        "reasoning_deadline",
    ]

    @property
    def content(self) -> str:
        is_picture = self.type == "image_generation_call"
        return readable(self.model_dump(exclude={"result"} if is_picture else None))


class ItemReference(Input):
    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    match item:
        case {"type": str(kind)} if kind in _UNSUPPORTED:
            raise ValueError(f"a '{kind}' item is not supported: {_UNSUPPORTED[kind]}")
        case dict() if item.get("type") is None:
            return item | {"type": "item_reference" if item.keys() <= {"id", "type"} else "message"}
    return item


Item = (
    MessageInput
    | ReasoningInput
    | NamedCallInput
    | BuiltInCallInput
    | ResultInput
    | AddedTools
    | HostedInput
)
InputItem = Annotated[
    Item | ItemReference, Field(discriminator="type"), BeforeValidator(_with_type)
]

ITEMS: TypeAdapter[list[Item]] = TypeAdapter(list[Annotated[Item, Field(discriminator="type")]])


def added_tools(items: list[Item]) -> list[ResponseTool]:
    return [
        tool for item in items if isinstance(item, AddedTools | ResultInput) for tool in item.tools
    ]


def as_messages(items: list[Item], toolset: Toolset) -> list[Message]:
    messages = []
    said = (item for item in items if not isinstance(item, AddedTools))
    for is_assistants, run in groupby(said, key=_is_assistants):
        if is_assistants:
            messages.append(_assistant_turn(list(run), toolset))
            continue
        for item in run:
            if isinstance(item, ResultInput):
                messages.append(item.as_message())
            elif isinstance(item, MessageInput):
                messages.append(Message(role=item.role, content=item.content))
    return messages


def _is_assistants(item: Item) -> bool:
    if isinstance(item, MessageInput):
        return item.role == "assistant"
    return not isinstance(item, ResultInput)


def _assistant_turn(items: list[Item], toolset: Toolset) -> Message:
    """One reply's thinking, text and calls are separate items, but one message to a template."""
    thoughts = [item.content or item.summary for item in items if isinstance(item, ReasoningInput)]
    contents = [item.content for item in items if isinstance(item, MessageInput | HostedInput)]
    calls = [item for item in items if isinstance(item, NamedCallInput | BuiltInCallInput)]
    if len(calls) > MAX_TOOLS:
        raise invalid(f"'input' has more than {MAX_TOOLS} function calls in a row.", "input")
    parts = [part for each in contents for part in ([each] if isinstance(each, str) else each)]
    try:
        return Message(
            role="assistant",
            content=parts,
            reasoning_content="\n".join(thoughts) or None,
            tool_calls=[call.as_call(toolset) for call in calls],
        )
    except ValidationError as error:  # Items within their limits may pass one when joined.
        raise invalid(f"In 'input': {explain(error).message}", "input") from None
