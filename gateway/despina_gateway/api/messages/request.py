"""The bodies of POST /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from despina.errors import invalid
from despina.protocol.calls import GenerationRequest
from despina.protocol.limits import MAX_MESSAGES, MAX_STOPS, MAX_TOOLS
from despina.protocol.messages import (
    Content,
    Function,
    FunctionCall,
    Input,
    Message,
    MixedContent,
    Name,
    Tool,
    ToolCall,
)
from despina.protocol.options import Count, Phrase
from despina_gateway.translation.blocks import BlocksBody
from despina_gateway.translation.bodies import expecting
from despina_gateway.translation.openai_fields import Effort, constrain, offer_to_template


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


def _as_chat_parts(content: Any) -> Any:
    return list(map(_as_chat_part, content)) if isinstance(content, list) else content


def _as_chat_part(block: Any) -> Any:
    match block:
        case {"type": "image"}:
            return ImageInput.model_validate(block).as_part()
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


def _refuse_documents(block: Any) -> Any:
    match block:
        case {"type": "document"}:
            raise ValueError("only text and images are read, but a block is a 'document'")
    return block


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


BlockInput = Annotated[
    TextInput | ImageInput | ThinkingInput | ToolUseInput | ToolResultInput,
    Field(discriminator="type"),
    BeforeValidator(_refuse_documents),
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
                if isinstance(block, TextInput | ImageInput)
            ],
            reasoning_content="\n".join(thoughts) or None,
            tool_calls=[block.as_call() for block in blocks if isinstance(block, ToolUseInput)],
        )
        return [*results, message]


class CustomTool(Input):
    type: Annotated[
        Literal["custom"], expecting("'custom': this server has no tools of its own")
    ] = "custom"
    name: Name
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None

    def as_tool(self) -> Tool:
        function = dict(self, parameters=self.input_schema)
        return Tool(function=Function.model_validate(function))


class ToolPolicy(Input):
    type: Literal["auto", "any", "none", "tool"]
    name: Name | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _names_its_tool(self) -> Self:
        if self.type == "tool" and self.name is None:
            raise ValueError("the type 'tool' needs a name")
        return self

    def as_choice(self) -> str | dict[str, Any]:
        if self.type == "tool":
            return {"function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Thinking(Input):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Input):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Input):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountRequest(BlocksBody):
    UNSUPPORTED: ClassVar = BlocksBody.UNSUPPORTED | {
        "container": "this server runs no code",
        "mcp_servers": "offer their tools in 'tools'",
    }
    SPELLINGS: ClassVar = {
        "stop": "stop_sequences",
        "structured_outputs": "output_config",
        "thinking_token_budget": "thinking",
    }

    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Content = ""
    tools: list[CustomTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolPolicy = ToolPolicy(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(
        None, description="`output_config.format`'s old name."
    )

    def translate(self, options: dict[str, Any]) -> None:
        super().translate(options)
        options["tools"] = [tool.as_tool() for tool in self.tools]
        options["tool_choice"] = self.tool_choice.as_choice()
        if self.tool_choice.disable_parallel_tool_use:
            options["parallel_tool_calls"] = False
        if self._ends_with_prefill():
            options.update(continue_final_message=True, add_generation_prompt=False)
        if output_format := self.output_config.format or self.output_format:
            constrain(options, {"json": output_format.json_schema}, "output_config")
        if self.output_config.effort:
            offer_to_template(options, reasoning_effort=self.output_config.effort)
        if self.thinking:
            offer_to_template(options, enable_thinking=self.thinking.type != "disabled")
            self.set_option(options, "thinking_token_budget", self.thinking.budget_tokens)

    def _ends_with_prefill(self) -> bool:
        last = self.messages[-1]
        says = any(isinstance(block, TextInput) and block.text for block in last.content)
        return last.role == "assistant" and says

    def call(self) -> GenerationRequest:
        messages = [Message(role="system", content=self.system)] if self.system else []
        messages += [message for turn in self.messages for message in turn.as_messages()]
        if len(messages) > MAX_MESSAGES:
            raise invalid(f"'messages' must come to at most {MAX_MESSAGES:,}.", "messages")
        return GenerationRequest(messages=messages, options=self.options)


class MessagesRequest(CountRequest):
    max_tokens: Count
    stop_sequences: list[Phrase] = Field([], max_length=MAX_STOPS, fail_fast=True)

    def translate(self, options: dict[str, Any]) -> None:
        super().translate(options)
        self.set_option(options, "max_tokens", self.max_tokens)
        if self.stop_sequences:
            self.set_option(options, "stop", self.stop_sequences)
