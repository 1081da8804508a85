"""Builds a message, and the events that tell of it."""

import time
from typing import Any, Literal

from pydantic import BaseModel, Field

from despina.errors import RequestError
from despina.protocol.events import Delta, ScoredToken
from despina_gateway.api.messages.request import MessagesRequest
from despina_gateway.errors import anthropic_error
from despina_gateway.generation import AcceptedGeneration
from despina_gateway.translation.blocks import BlocksTranslation, ReplyBlock
from despina_gateway.translation.replies import Progress, new_id
from despina_gateway.translation.tools import finished_arguments

StopReason = Literal[
    "end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"
]

#: Claude Code gives up on a stream of nothing but pings, so an empty event comes this often.
PINGS_SECONDS = 240

_ENDING = {"stop_reason", "stop_sequence"}
_STOP_REASONS: dict[str | None, StopReason] = {"length": "max_tokens", "tool_calls": "tool_use"}
_DELTA_SHAPES = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_call": ("input_json_delta", "partial_json"),
}


class TextBlock(BaseModel):
    type: Literal["text"] = "text"
    text: str


class ThinkingBlock(BaseModel):
    type: Literal["thinking"] = "thinking"
    thinking: str
    signature: str = Field("", description="Always empty, and never checked.")


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"] = "tool_use"
    id: str
    name: str
    input: dict[str, Any]


ContentBlock = TextBlock | ThinkingBlock | ToolUseBlock


class MessageUsage(BaseModel):
    input_tokens: int = Field(description="Those not read from the cache.")
    cache_read_input_tokens: int = 0
    cache_creation_input_tokens: int = 0
    output_tokens: int = 0


class AssistantMessage(BaseModel):
    id: str
    type: Literal["message"] = "message"
    role: Literal["assistant"] = "assistant"
    model: str
    content: list[ContentBlock] = []
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None
    usage: MessageUsage


class MessageTranslation(BlocksTranslation):
    _message: AssistantMessage
    #: The tokens that the context has left for the reply.
    _room: int

    def __init__(self, body: MessagesRequest) -> None:
        super().__init__(body.stream)
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._max_tokens = body.options.max_tokens
        self._has_started = self._has_tokens = False
        self._next_event_at = time.monotonic() + PINGS_SECONDS

    def accept(self, prompt_index: int, generation: AcceptedGeneration) -> None:
        usage = MessageUsage(input_tokens=generation.accepted.prompt_tokens)
        self._message = AssistantMessage(id=new_id("msg_"), model=generation.model_id, usage=usage)
        self._room = generation.description.max_model_len - usage.input_tokens

    def feed(self, prompt_index: int, event: Progress) -> None:
        if isinstance(event, Delta):
            if not self._has_tokens:
                self._has_tokens = True
                self._message.usage.input_tokens -= event.cached_tokens
                self._message.usage.cache_read_input_tokens = event.cached_tokens
            self._start()
        super().feed(prompt_index, event)

    def opened(self, block: ReplyBlock) -> None:
        content = self._content(block)
        self.emit_named("content_block_start", index=block.index, content_block=content)

    def grew(self, block: ReplyBlock, piece: str, logprobs: list[ScoredToken]) -> None:
        if not (block.kind == "reasoning" and self._omits_thinking):
            self._emit_piece(block, piece)

    def closed(self, block: ReplyBlock, cut_short: bool) -> None:
        self._message.content.append(self._content(block))
        self.emit_named("content_block_stop", index=block.index)

    async def finish(self) -> None:
        message, last, num_tokens = self._message, self.last_delta, self.statistics.output_tokens
        if last.finish_reason == "stop" and isinstance(last.stop_reason, str):
            message.stop_reason, message.stop_sequence = "stop_sequence", last.stop_reason
        elif last.finish_reason == "length" and self._room == num_tokens != self._max_tokens:
            message.stop_reason = "model_context_window_exceeded"
        else:
            message.stop_reason = _STOP_REASONS.get(last.finish_reason, "end_turn")
        message.usage.output_tokens = num_tokens
        ending = message.model_dump(include=_ENDING)
        self.emit_named("message_delta", delta=ending, usage=message.usage)
        self.emit_named("message_stop")

    def fail(self, error: RequestError) -> None:
        self._start()
        self.emit_named("error", **anthropic_error(error))

    def fill_silence(self) -> None:
        if time.monotonic() < self._next_event_at:
            self.emit_named("ping")
            return
        self._start()
        self._next_event_at = time.monotonic() + PINGS_SECONDS
        if block := self.open_block:
            self._emit_piece(block, "")
        else:
            ending = self._message.model_dump(include=_ENDING)
            self.emit_named("message_delta", delta=ending, usage={"output_tokens": 0})

    def whole(self) -> AssistantMessage:
        return self._message

    def _start(self) -> None:
        """As late as it can be, since only the first token tells how much was cached."""
        if not self._has_started:
            self._has_started = True
            self.emit_named("message_start", message=self._message)

    def _emit_piece(self, block: ReplyBlock, piece: str) -> None:
        kind, key = _DELTA_SHAPES[block.kind]
        self.emit_named("content_block_delta", index=block.index, delta={"type": kind, key: piece})

    def _content(self, block: ReplyBlock) -> ContentBlock:
        if block.kind == "tool_call":
            return ToolUseBlock(
                id=block.call_id, name=block.name, input=finished_arguments(block.text)
            )
        if block.kind == "reasoning":
            return ThinkingBlock(thinking="" if self._omits_thinking else block.text)
        return TextBlock(text=block.text)
