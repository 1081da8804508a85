"""The body of POST /v1/chat/completions."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from despina.errors import invalid
from despina.protocol.calls import GenerationRequest
from despina.protocol.limits import MAX_MESSAGES, MAX_TOOLS
from despina.protocol.messages import Content, Input, Message, NamedToolChoice, Tool
from despina.protocol.options import Count
from despina_gateway.translation.bodies import expecting
from despina_gateway.translation.choices import ChoicesBody
from despina_gateway.translation.openai_fields import (
    Effort,
    ToolMode,
    Verbosity,
    allowed_tools,
    offer_to_template,
    set_effort,
)

Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class Prediction(Input):
    type: Literal["content"] = "content"
    content: Content


class AllowedTools(Input):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedToolChoice] = Field(max_length=MAX_TOOLS, fail_fast=True)


class AllowedToolsChoice(Input):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ChatToolChoice = Annotated[
    ToolMode | NamedToolChoice | AllowedToolsChoice,
    expecting('auto, none, required, or {"type": "function", "function": {"name": "..."}}'),
]


class ChatRequest(ChoicesBody):
    UNSUPPORTED: ClassVar = ChoicesBody.UNSUPPORTED | {
        "audio": "replies are text",
        "echo": "use /v1/completions",
        "function_call": "use tool_choice",
        "functions": "use tools",
        "moderation": "this server has no moderation model",
        "web_search_options": "offer a search function in tools",
    }
    SPELLINGS: ClassVar = ChoicesBody.SPELLINGS | {"logprobs": "top_logprobs"}

    messages: Messages
    logprobs: bool = Field(False, description="Return each token's logprob.")
    top_logprobs: Count = Field(0, description="And this many alternatives.")
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ChatToolChoice | None = None
    prediction: Annotated[Prediction | str, expecting('{"content": "..."}')] | None = Field(
        None, description="Text that the reply is expected to resemble."
    )
    reasoning_effort: Effort | None = Field(None, description="Given to the chat template.")
    include_reasoning: bool = Field(True, description="False leaves the thinking out.")
    documents: list[dict[str, Any]] = Field(
        [], fail_fast=True, description="Given to the chat template."
    )
    modalities: list[Literal["text"]] = Field(["text"], fail_fast=True)
    verbosity: Verbosity = "medium"

    def translate(self, options: dict[str, Any]) -> None:
        super().translate(options)
        if self.top_logprobs and not self.logprobs:
            raise invalid("'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
        options["logprobs"] = self.top_logprobs if self.logprobs else None
        predicted = self.prediction
        options["prediction"] = (
            predicted.content if isinstance(predicted, Prediction) else predicted
        )
        set_effort(options, self.reasoning_effort)
        if self.documents:
            offer_to_template(options, documents=self.documents)
        self._translate_tools(options)

    def _translate_tools(self, options: dict[str, Any]) -> None:
        if isinstance(self.tool_choice, AllowedToolsChoice):
            allowed = self.tool_choice.allowed_tools
            names = [tool.function.name for tool in allowed.tools]
            options.update(tools=allowed_tools(self.tools, names), tool_choice=allowed.mode)
        else:
            options.update(tools=self.tools, tool_choice=self.tool_choice)

    def call(self) -> GenerationRequest:
        return GenerationRequest(messages=self.messages, options=self.options)
