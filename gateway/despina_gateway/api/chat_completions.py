"""POST /v1/chat/completions."""

from typing import Annotated, Any, ClassVar, Literal

from aiohttp import web
from pydantic import BaseModel, Field

from despina.errors import invalid
from despina.protocol.calls import GenerationRequest
from despina.protocol.events import Delta, ToolCallDelta
from despina.protocol.limits import MAX_MESSAGES, MAX_TOOLS
from despina.protocol.messages import Content, Input, Message, NamedToolChoice, Tool
from despina.protocol.options import Count
from despina_gateway.api.openapi import documented
from despina_gateway.translation.bodies import expecting, read_body
from despina_gateway.translation.choices import (
    ChoicesBody,
    ChoicesTranslation,
    Envelope,
    PromptFacts,
    ReplyChoice,
)
from despina_gateway.translation.logprobs import ChatLogprobs, token_logprobs
from despina_gateway.translation.openai_fields import (
    Effort,
    ToolMode,
    Verbosity,
    allowed_tools,
    offer_to_template,
    set_effort,
)
from despina_gateway.translation.relay import relay
from despina_gateway.translation.replies import Omitted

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


class CalledFunction(BaseModel):
    name: Omitted[str] = None
    arguments: str


class ChatToolCall(BaseModel):
    index: Omitted[int] = Field(None, description="Only in a stream.")
    id: Omitted[str] = None
    type: Omitted[Literal["function"]] = None
    function: CalledFunction


class ChatDelta(BaseModel):
    role: Omitted[Literal["assistant"]] = None
    content: Omitted[str] = None
    reasoning: Omitted[str] = None
    reasoning_content: Omitted[str] = Field(None, description="The same, under its older name.")
    tool_calls: Omitted[list[ChatToolCall]] = None


class ChatMessage(ChatDelta):
    content: str | None
    refusal: None = None


class ChatChoice(ReplyChoice):
    message: Omitted[ChatMessage] = Field(None, description="In a plain reply.")
    delta: Omitted[ChatDelta] = Field(None, description="In a stream.")
    logprobs: ChatLogprobs | None


class ChatCompletion(PromptFacts, Envelope):
    object: Literal["chat.completion", "chat.completion.chunk"]
    choices: list[ChatChoice]


class _ChatTranslation(ChoicesTranslation[ChatChoice]):
    ID_PREFIX = "chatcmpl-"

    def __init__(self, body: ChatRequest) -> None:
        super().__init__(body)
        self._include_reasoning = body.include_reasoning
        self._told_of_prompt = False

    def choice(self, index: int, delta: Delta, is_first: bool) -> ChatChoice:
        reasoning = delta.reasoning if delta.reasoning and self._include_reasoning else None
        said: dict[str, Any] = {
            "role": "assistant" if is_first else None,
            "content": delta.text or ("" if is_first and not delta.tool_calls else None),
            "reasoning": reasoning,
            "reasoning_content": reasoning,
            "tool_calls": [self._tool_call(call) for call in delta.tool_calls or []] or None,
        }
        return ChatChoice(
            message=None if self.stream else ChatMessage(**said),
            delta=ChatDelta(**said) if self.stream else None,
            logprobs=self._logprobs(delta),
            **self.choice_fields(index, delta),
        )

    def envelope(self, choices: list[ChatChoice], **fields: Any) -> ChatCompletion:
        if not (self._told_of_prompt or "prompt_progress" in fields):
            self._told_of_prompt = True
            fields |= self.prompt_facts(0, self.options.prompt_logprobs)
        return ChatCompletion(
            object="chat.completion.chunk" if self.stream else "chat.completion",
            choices=choices,
            **fields,
        )

    def _tool_call(self, call: ToolCallDelta) -> ChatToolCall:
        return ChatToolCall(
            index=call.index if self.stream else None,
            id=call.id,
            type="function" if call.id else None,
            function=CalledFunction(name=call.name, arguments=call.arguments),
        )

    def _logprobs(self, delta: Delta) -> ChatLogprobs | None:
        if self.options.logprobs is None:
            return None
        return ChatLogprobs(content=token_logprobs(delta.logprobs or [], self.tokens_as_ids))


@documented(body=ChatRequest, reply=ChatCompletion, streams=True)
async def create_chat_completion(request: web.Request) -> web.StreamResponse:
    """Answers a conversation, in the shape of OpenAI's chat API."""
    body = await read_body(request, ChatRequest)
    return await relay(request, body, [body.call()], _ChatTranslation(body))


routes = [web.post("/v1/chat/completions", create_chat_completion)]
