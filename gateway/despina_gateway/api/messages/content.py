"""The content blocks of a Messages request, and the chat messages that they amount to."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from despina.protocol.limits import MAX_TOOLS
from despina.protocol.messages import (
    FunctionCall,
    Input,
    Message,
    MixedContent,
    ToolCall,
    is_pdf,
    text_of_file,
)
from despina_gateway.translation.blocks import readable

#: What Anthropic's servers did in an earlier turn, beside the types that end in `_tool_result`.
_RECORDS = (
    *("server_tool_use", "mcp_tool_use", "mcp_tool_listing", "container_upload"),
    *("tool_reference", "tool_addition", "tool_removal", "browser_state"),
)


def _as_blocks(content: Any) -> Any:
    """Every block that has a meaning as text becomes text."""
    if isinstance(content, list):
        return [plain for block in content for plain in _as_plain_blocks(block)]
    return _texts(content) if isinstance(content, str) else content


def _as_plain_blocks(block: Any) -> list[Any]:
    match block:
        case {"type": "document", "source": source}:
            return _texts(block.get("title"), block.get("context"), skip_empty=True) + _read(source)
        case {"type": "search_result", "content": list(content)}:
            heading = _texts(block.get("title"), block.get("source"), skip_empty=True)
            return [*heading, *_as_blocks(content)]
        case {"type": "compaction" | "fallback"}:
            return _texts(block.get("content"), skip_empty=True)
        case {"type": str(kind)} if kind in _RECORDS or kind.endswith("_tool_result"):
            return _texts(readable(block))
    return [block]


def _read(source: Any) -> list[Any]:
    match source:
        case {"type": "text", "data": str(text)}:
            return _texts(text)
        case {"type": "content", "content": str() | list() as content}:
            return list(_as_blocks(content))
        case {"type": "base64", "data": str(data)} if is_pdf(data):
            return [{"type": "document", "source": source}]
        case {"type": "base64", "data": str(data)}:
            return _texts(text_of_file(data, "document"))
    raise ValueError(
        "a 'document' must bring its text or its PDF, since no URL or file id is fetched"
    )


def _texts(*texts: Any, skip_empty: bool = False) -> list[Any]:
    return [{"type": "text", "text": text} for text in texts if text or not skip_empty]


class TextInput(Input):
    type: Literal["text"]
    text: str


class InlineSource(Input):
    type: Literal["base64"]
    data: str

    @property
    def url(self) -> str:
        return f"data:;base64,{self.data}"


class UrlSource(Input):
    type: Literal["url"]
    url: str


class ImageInput(Input):
    type: Literal["image"]
    source: InlineSource | UrlSource = Field(discriminator="type")

    def as_part(self) -> dict[str, str]:
        return {"type": "image_url", "image_url": self.source.url}


class PdfInput(Input):
    type: Literal["document"]
    source: InlineSource

    def as_part(self) -> dict[str, Any]:
        return {"type": "file", "file": {"file_data": self.source.data}}


def _as_chat_parts(content: Any) -> Any:
    return list(map(_as_chat_part, _as_blocks(content))) if isinstance(content, list) else content


def _as_chat_part(block: Any) -> Any:
    match block:
        case {"type": "image"}:
            return ImageInput.model_validate(block).as_part()
        case {"type": "document"}:
            return PdfInput.model_validate(block).as_part()
    return block


class ThinkingInput(Input):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseInput(Input):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = Field({})

    def as_call(self) -> ToolCall:
        return ToolCall(id=self.id, function=FunctionCall(name=self.name, arguments=self.input))


class ToolResultInput(Input):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[MixedContent, BeforeValidator(_as_chat_parts)] = ""
    is_error: bool = False

    def as_message(self) -> Message:
        content = self.content
        if self.is_error:
            content = f"Error: {content}" if isinstance(content, str) else ["Error:", *content]
        return Message(role="tool", content=content, tool_call_id=self.tool_use_id)


BlockInput = Annotated[
    TextInput | ImageInput | PdfInput | ThinkingInput | ToolUseInput | ToolResultInput,
    Field(discriminator="type"),
]
Blocks = Annotated[
    list[BlockInput],
    Field(max_length=MAX_TOOLS, fail_fast=True),
    BeforeValidator(_as_blocks, json_schema_input_type=str | list[BlockInput]),
]


class Turn(Input):
    role: Literal["user", "assistant", "system"]
    content: Blocks = Field([])

    def as_messages(self) -> list[Message]:
        """Each tool result is a message of its own, ahead of whatever else the turn says."""
        blocks = self.content
        results = [block.as_message() for block in blocks if isinstance(block, ToolResultInput)]
        if results and len(results) == len(blocks):
            return results
        thoughts = [block.thinking for block in blocks if isinstance(block, ThinkingInput)]
        message = Message(
            role=self.role,
            content=[
                block.text if isinstance(block, TextInput) else block.as_part()
                for block in blocks
                if isinstance(block, TextInput | ImageInput | PdfInput)
            ],
            reasoning_content="\n".join(thoughts) or None,
            tool_calls=[block.as_call() for block in blocks if isinstance(block, ToolUseInput)],
        )
        return [*results, message]
