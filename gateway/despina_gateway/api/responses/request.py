"""The body of POST /v1/responses."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from despina.errors import invalid
from despina.protocol.calls import GenerationRequest
from despina.protocol.dialects import Effort, Verbosity, constrain, set_effort, set_verbosity
from despina.protocol.limits import MAX_MESSAGES
from despina.protocol.messages import Input, Message, Name
from despina.protocol.options import CountOrSentinel
from despina_gateway.api.responses.items import InputItem, Item, added_tools, as_messages
from despina_gateway.api.responses.tools import ResponseToolChoice, ResponseTools, Toolset
from despina_gateway.translation.blocks import BlocksBody


class TextFormat(Input):
    model_config = ConfigDict(serialize_by_alias=True)

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    strict: bool | None = None
    json_schema: dict[str, Any] | None = Field(None, alias="schema")

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("the type json_schema needs a schema")
        return self


class TextSettings(Input):
    format: TextFormat = TextFormat(type="text")
    verbosity: Verbosity = "medium"


class ReasoningSettings(Input):
    effort: Effort | None = None


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


InputItems = Annotated[
    list[InputItem],
    Field(max_length=MAX_MESSAGES, fail_fast=True),
    BeforeValidator(_as_items, json_schema_input_type=str | list[InputItem]),
]


class ResponseRequest(BlocksBody):
    UNSUPPORTED: ClassVar = BlocksBody.UNSUPPORTED | {
        "background": "set 'stream' to follow a long reply",
        "context_management": "set 'truncation' to auto",
        "conversation": "use previous_response_id",
        "messages": "send the conversation as 'input'",
        "moderation": "this server has no moderation model",
        "prompt": "send the text as instructions",
    }
    SPELLINGS: ClassVar = {
        "logprobs": "top_logprobs",
        "max_tokens": "max_output_tokens",
        "messages": "input",
        "structured_outputs": "text",
    }

    input: InputItems = Field([])
    instructions: str | None = Field(None, description="A system message, for this turn only.")
    previous_response_id: Name | None = Field(None, description="Continue that conversation.")
    store: bool = Field(True, description="Keep the response, while there is room.")
    max_output_tokens: CountOrSentinel | None = None
    text: TextSettings = TextSettings()
    tools: ResponseTools = Field([])
    tool_choice: ResponseToolChoice = "auto"
    reasoning: ReasoningSettings = ReasoningSettings()
    include: list[str] = Field(
        [], fail_fast=True, description="`message.output_text.logprobs` adds logprobs."
    )
    top_logprobs: CountOrSentinel = 0
    metadata: dict[str, Any] = Field({}, max_length=64, description="Repeated in the response.")
    truncation: Literal["auto", "disabled"] = Field(
        "disabled", description="`auto` drops the oldest turns of a conversation that does not fit."
    )

    def translate(self, options: dict[str, Any]) -> None:
        super().translate(options)
        if self.max_output_tokens is not None:
            self.set_option(options, "max_tokens", self.max_output_tokens)
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        options["logprobs"] = self.top_logprobs if wants_logprobs else None
        if self.text.format.type == "json_object" and not self.text.format.json_schema:
            constrain(options, {"json_object": True}, "text")
        elif self.text.format.type != "text":
            constrain(options, {"json": self.text.format.json_schema}, "text")
        set_effort(options, self.reasoning.effort)
        set_verbosity(options, self.text.verbosity)

    def call(self, conversation: list[Item]) -> tuple[GenerationRequest, Toolset]:
        toolset = Toolset(self.tools, added_tools(conversation))
        messages = as_messages(conversation, toolset)
        if self.instructions:
            messages.insert(0, Message(role="system", content=self.instructions))
        if not 0 < len(messages) <= MAX_MESSAGES:
            raise invalid(f"'input' must come to 1 to {MAX_MESSAGES:,} messages.", "input")
        request = GenerationRequest(messages=messages, options=self.options)
        return request.with_options(**toolset.options(self.tool_choice)), toolset
