"""POST /v1/chat/completions."""

from typing import Any, Literal

from aiohttp import web
from pydantic import BaseModel, Field

from despina.protocol.events import Delta, ToolCallDelta
from despina_gateway.api.chat_request import ChatRequest
from despina_gateway.api.openapi import documented
from despina_gateway.translation.bodies import read_body
from despina_gateway.translation.choices import Choice, ChoicesTranslation, Envelope, PromptFacts
from despina_gateway.translation.logprobs import ChatLogprobs, token_logprobs
from despina_gateway.translation.relay import relay
from despina_gateway.translation.wire import Omitted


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


class ChatChoice(Choice):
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
        if not self._told_of_prompt:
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
