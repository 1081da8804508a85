"""The items of a Responses conversation, and the chat messages that they amount to."""

from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from despina.errors import explain, invalid
from despina.protocol.limits import MAX_TOOLS
from despina.protocol.messages import Content, FunctionCall, Input, Message, MixedContent, ToolCall

_CHAT_PART_TYPES = {
    "input_text": "text",
    "output_text": "text",
    "reasoning_text": "text",
    "summary_text": "text",
    "input_image": "image_url",
    "input_file": "file",
}


def _as_chat_part(part: Any) -> Any:
    match part:
        case {"type": str(kind)} if kind in _CHAT_PART_TYPES:
            return part | {"type": _CHAT_PART_TYPES[kind]}
    return part


def _as_chat_parts(content: Any) -> Any:
    return [_as_chat_part(part) for part in content] if isinstance(content, list) else content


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


class FunctionCallInput(Input):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str = ""


class FunctionOutputInput(Input):
    type: Literal["function_call_output"]
    call_id: str
    output: MixedParts = ""


class ItemReference(Input):
    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    if not isinstance(item, dict) or item.get("type") is not None:
        return item
    return item | {"type": "item_reference" if item.keys() <= {"id", "type"} else "message"}


Item = MessageInput | ReasoningInput | FunctionCallInput | FunctionOutputInput
InputItem = Annotated[
    Item | ItemReference, Field(discriminator="type"), BeforeValidator(_with_type)
]

ITEMS: TypeAdapter[list[Item]] = TypeAdapter(list[Annotated[Item, Field(discriminator="type")]])


def as_messages(items: list[Item]) -> list[Message]:
    messages = []
    for is_assistants, run in groupby(items, key=_is_assistants):
        if is_assistants:
            messages.append(_assistant_turn(list(run)))
            continue
        for item in run:
            if isinstance(item, FunctionOutputInput):
                messages.append(
                    Message(role="tool", content=item.output, tool_call_id=item.call_id)
                )
            elif isinstance(item, MessageInput):
                messages.append(Message(role=item.role, content=item.content))
    return messages


def _is_assistants(item: Item) -> bool:
    if isinstance(item, MessageInput):
        return item.role == "assistant"
    return not isinstance(item, FunctionOutputInput)


def _assistant_turn(items: list[Item]) -> Message:
    """One reply's thinking, text and calls are separate items, but one message to a template."""
    thoughts = [item.content or item.summary for item in items if isinstance(item, ReasoningInput)]
    contents = [item.content for item in items if isinstance(item, MessageInput)]
    calls = [
        ToolCall(id=item.call_id, function=FunctionCall(name=item.name, arguments=item.arguments))
        for item in items
        if isinstance(item, FunctionCallInput)
    ]
    if len(calls) > MAX_TOOLS:
        raise invalid(f"'input' has more than {MAX_TOOLS} function calls in a row.", "input")
    parts = [part for each in contents for part in ([each] if isinstance(each, str) else each)]
    reasoning = "\n".join(thoughts) or None
    try:
        return Message(
            role="assistant", content=parts, reasoning_content=reasoning, tool_calls=calls
        )
    except ValidationError as error:  # Items within their limits may pass one when joined.
        raise invalid(f"In 'input': {explain(error).message}", "input") from None
