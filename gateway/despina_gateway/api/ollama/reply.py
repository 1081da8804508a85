"""Builds the reply of /api/chat or /api/generate, whole or as one JSON object a line."""

import time
from abc import abstractmethod
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel, Field

from despina.errors import RequestError
from despina.protocol.events import Delta, Done, Statistics, fold
from despina_gateway.api import openapi
from despina_gateway.api.ollama.request import OllamaBody
from despina_gateway.errors import ollama_error
from despina_gateway.generation import AcceptedGeneration
from despina_gateway.translation.logprobs import TokenLogprob, token_logprobs
from despina_gateway.translation.replies import JsonLinesTranslation, Omitted, Progress
from despina_gateway.translation.tools import finished_arguments

_NS_PER_MS = 10**6


class OllamaError(BaseModel):
    error: str


documented = partial(
    openapi.documented, failure=OllamaError, stream_type=JsonLinesTranslation.STREAM_TYPE
)


class OllamaReply(BaseModel):
    """Durations are in nanoseconds. Only a stream's last object has them."""

    model: str
    created_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    done: bool = False
    done_reason: Omitted[Literal["stop", "length", "load", "unload"]] = None
    logprobs: Omitted[list[TokenLogprob]] = None
    total_duration: Omitted[int] = None
    load_duration: Omitted[int] = None
    prompt_eval_count: Omitted[int] = None
    prompt_eval_duration: Omitted[int] = None
    eval_count: Omitted[int] = None
    eval_duration: Omitted[int] = None


class OllamaFunction(BaseModel):
    index: int
    name: str
    arguments: dict[str, Any]


class OllamaCall(BaseModel):
    id: str
    function: OllamaFunction


class OllamaMessage(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str = ""
    thinking: Omitted[str] = None
    tool_calls: Omitted[list[OllamaCall]] = None


class OllamaChatReply(OllamaReply):
    message: OllamaMessage = OllamaMessage()


class OllamaGenerateReply(OllamaReply):
    response: str = ""
    thinking: Omitted[str] = None
    context: Omitted[list[int]] = Field(None, description="The prompt's and the reply's tokens.")


class OllamaTranslation(JsonLinesTranslation):
    """Its clock starts when it is made."""

    _statistics: Statistics

    def __init__(self, body: OllamaBody) -> None:
        super().__init__(body.stream)
        self.prompt_token_ids: list[int] | None = None
        self.deltas: list[Delta] = []
        self._model = body.model or ""
        self._started_at = self._accepted_at = time.monotonic_ns()

    @abstractmethod
    def reply(self, said: Delta, **fields: Any) -> OllamaReply: ...

    def accept(self, prompt_index: int, generation: AcceptedGeneration) -> None:
        self._model = self._model or generation.model_id
        self._accepted_at = time.monotonic_ns()
        self.prompt_token_ids = generation.accepted.prompt_token_ids

    def feed(self, prompt_index: int, event: Progress) -> None:
        if isinstance(event, Done):
            self._statistics = event.statistics
        elif isinstance(event, Delta):
            self.deltas.append(event)
            if self.stream and (event.text or event.reasoning or event.logprobs):
                self.emit(self._reply(event.model_copy(update={"tool_calls": None})))

    async def finish(self) -> None:
        # A call's arguments are an object here, so it cannot be sent in pieces.
        if calls := fold(self.deltas).tool_calls:
            self.emit(self._reply(Delta(type="delta", id="", tool_calls=calls)))
        self.emit(self._reply(Delta(type="delta", id=""), **self._ending()))

    def fail(self, error: RequestError) -> None:
        self.emit(ollama_error(error))

    def fill_silence(self) -> None:
        self.emit(self._reply(Delta(type="delta", id="")))

    def whole(self) -> OllamaReply:
        return self._reply(fold(self.deltas), **self._ending())

    def _reply(self, said: Delta, **fields: Any) -> OllamaReply:
        logprobs = token_logprobs(said.logprobs or []) or None
        return self.reply(said, model=self._model, logprobs=logprobs, **fields)

    def _ending(self) -> dict[str, Any]:
        counted = self._statistics
        return {
            "done": True,
            "done_reason": "length" if self.deltas[-1].finish_reason == "length" else "stop",
            "total_duration": time.monotonic_ns() - self._started_at,
            "load_duration": self._accepted_at - self._started_at,
            "prompt_eval_count": counted.prompt_tokens,
            "prompt_eval_duration": _divisor(counted.first_token_ms - counted.wait_ms),
            "eval_count": counted.output_tokens,
            "eval_duration": _divisor(counted.total_ms - counted.first_token_ms),
        }


def _divisor(milliseconds: float) -> int:
    """Clients divide a count by these nanoseconds to show a speed."""
    return max(1, round(milliseconds * _NS_PER_MS))


class ChatTranslation(OllamaTranslation):
    def reply(self, said: Delta, **fields: Any) -> OllamaChatReply:
        calls = [
            OllamaCall(
                id=call.id or "",
                function=OllamaFunction(
                    index=call.index,
                    name=call.name or "",
                    arguments=finished_arguments(call.arguments),
                ),
            )
            for call in said.tool_calls or []
        ]
        message = OllamaMessage(
            content=said.text, thinking=said.reasoning or None, tool_calls=calls or None
        )
        return OllamaChatReply(message=message, **fields)


class GenerateTranslation(OllamaTranslation):
    def reply(self, said: Delta, **fields: Any) -> OllamaGenerateReply:
        reply = OllamaGenerateReply(response=said.text, thinking=said.reasoning or None, **fields)
        if reply.done and self.prompt_token_ids:
            reply.context = self.prompt_token_ids + fold(self.deltas).token_ids
        return reply
