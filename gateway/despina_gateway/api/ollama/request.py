"""The bodies of POST /api/chat and /api/generate. `protocol.dialects` reads their options."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from despina.errors import invalid
from despina.protocol.calls import GenerationRequest, Infill
from despina.protocol.dialects import offer
from despina.protocol.limits import MAX_IMAGES, MAX_MESSAGES, MAX_TOOLS
from despina.protocol.messages import (
    Content,
    Image,
    Message,
    SpellChecked,
    Tool,
    ToolCall,
    file_start,
)
from despina.protocol.options import UNLIMITED, TokenIds
from despina_gateway.translation.blocks import BlocksBody, offer_penalty_window
from despina_gateway.translation.bodies import expecting

Base64Images = Annotated[list[str], Field(max_length=MAX_IMAGES, fail_fast=True)]
Role = Annotated[
    Literal["system", "developer", "user", "assistant", "tool"],
    BeforeValidator(lambda role: str(role).lower()),
]

#: Ollama has dropped these samplers and ignores them, so its clients still send any value.
_RETIRED_OPTIONS = ("mirostat", "tfs_z", "penalize_newline")
_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION_PART = re.compile(rf"(\d+(?:\.\d*)?|\.\d+)({'|'.join(_UNIT_SECONDS)})")
_DURATION = re.compile(rf"[-+]?({_DURATION_PART.pattern}){{1,8}}")
#: A longer stay is for good.
_MAX_KEEP_ALIVE = 100 * 365 * 86400
_WAV_OR_MP3 = re.compile(rb"RIFF.{4}WAVE|ID3|\xff[\xe0-\xff]", re.DOTALL)
_BARE_TEMPLATE = re.compile(r"\s*\{\{-?\s*\.Prompt\s*-?\}\}\s*")


def _seconds(duration: Any) -> Any:
    """Ollama takes Go's durations, such as 1h30m, and a number as seconds."""
    if not (isinstance(duration, str) and _DURATION.fullmatch(duration)):
        return None if duration == "" else duration
    parts = _DURATION_PART.findall(duration)
    seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)
    return -seconds if duration.startswith("-") else seconds


KeepAlive = Annotated[
    float | None,
    BeforeValidator(_seconds, json_schema_input_type=float | str | None),
    expecting("seconds, or a duration such as 10m or 1h30m"),
    AfterValidator(lambda seconds: seconds and (seconds if seconds < _MAX_KEEP_ALIVE else -1)),
    Field(description="How long a model that loaded on demand stays idle. Negative: for good."),
]


class ContextOptions(SpellChecked):
    """Those of Ollama's `options` that are about the context."""

    num_ctx: int = Field(0, description="Nothing is cut from a prompt if the context is smaller.")
    num_keep: int = Field(4, ge=-1, description="A cut spares this many of `context`'s first ids.")


class OllamaBody(BlocksBody):
    SPELLINGS: ClassVar = {"logprobs": "top_logprobs"}

    context_options: SkipJsonSchema[ContextOptions] = ContextOptions()
    stream: bool = Field(True, description="Reply with one JSON object a line.")
    keep_alive: KeepAlive = None
    truncate: bool = Field(True, description="Leave out the oldest turns, or `context`, to fit.")
    logprobs: bool = Field(False, description="Return each token's logprob.")
    top_logprobs: int = Field(0, ge=0, le=20, description="And this many alternatives.")

    @model_validator(mode="before")
    @classmethod
    def _read_options(cls, fields: Any) -> Any:
        match fields:
            case {"options": dict(given)}:
                kept = {name: given[name] for name in given if name not in _RETIRED_OPTIONS}
                return fields | {"options": kept, "context_options": kept}
        return fields

    def translate(self, options: dict[str, Any]) -> None:
        super().translate(options)
        options["logprobs"] = self.top_logprobs if self.logprobs else None
        offer_penalty_window(options)


class OllamaTurn(SpellChecked):
    role: Role
    content: Content = ""
    thinking: str | None = None
    images: Base64Images = Field([])
    tool_calls: list[ToolCall] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaChatRequest(OllamaBody):
    messages: list[OllamaTurn] = Field(
        [], max_length=MAX_MESSAGES, fail_fast=True, description="None only loads the model."
    )
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    system: str = Field("", description="For a conversation that has no system message.")

    def translate(self, options: dict[str, Any]) -> None:
        super().translate(options)
        options["tools"] = self.tools
        match self.messages:
            case [*_, OllamaTurn(role="assistant", content=opening, tool_calls=[])] if opening:
                options.update(continue_final_message=True, add_generation_prompt=False)

    def call(self) -> GenerationRequest:
        is_instructed = any(turn.role == "system" for turn in self.messages)
        messages = [] if is_instructed else _as_instructions(self.system)
        unanswered: list[ToolCall] = []
        for index, turn in enumerate(self.messages):
            # Ollama's clients seldom keep a call's id, but chat templates pair results by it.
            calls = [
                call.model_copy(update={"id": call.id or f"call_{index}_{place}"})
                for place, call in enumerate(turn.tool_calls)
            ]
            unanswered = list(calls) or unanswered
            is_result = turn.role == "tool"
            message = Message(
                role=turn.role,
                content=turn.content,
                reasoning_content=turn.thinking,
                images=_as_images(turn.images),
                tool_calls=calls,
                tool_call_id=_take_call_id(turn, unanswered) if is_result else None,
                name=turn.tool_name if is_result else None,
            )
            messages.append(message)
        return GenerationRequest(messages=messages, options=self.options)


def _take_call_id(result: OllamaTurn, unanswered: list[ToolCall]) -> str | None:
    """The id of the first call that the result can belong to."""
    for call in unanswered:
        is_named = (result.tool_name or call.function.name) == call.function.name
        if call.id == result.tool_call_id if result.tool_call_id else is_named:
            unanswered.remove(call)
            return call.id
    return result.tool_call_id


class OllamaGenerateRequest(OllamaBody):
    UNSUPPORTED: ClassVar = OllamaBody.UNSUPPORTED | dict.fromkeys(
        ("messages", "tools"), "use /api/chat"
    )

    prompt: str = Field("", description="With no `suffix` either, the model is only loaded.")
    suffix: str = Field("", description="The text after the reply.")
    system: str = ""
    images: Base64Images = Field([])
    raw: bool = Field(False, description="Use no chat template.")
    template: str = Field("", description="Only `{{ .Prompt }}`, which means the same as `raw`.")
    context: TokenIds = Field([], description="That of an earlier reply, to continue from.")

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.template and not _BARE_TEMPLATE.fullmatch(self.template):
            raise invalid(
                "'template' is not supported here: write the prompt yourself and set 'raw', or "
                "start the server with --chat-template.",
                "template",
            )
        if self.raw and (self.system or self.context):
            raise invalid("'raw' cannot go with 'system' or 'context'.", "raw")
        if self.context and self.images:
            raise invalid("'context' cannot go with 'images'. Use /api/chat.", "context")
        return self

    def translate(self, options: dict[str, Any]) -> None:
        super().translate(options)
        offer(options, "max_tokens", UNLIMITED)

    def call(self, has_chat_template: bool) -> GenerationRequest:
        """Without `context`. A base model's prompt stays as it is, as in Ollama."""
        images = _as_images(self.images)
        if self.suffix or self.raw or self.template or not (has_chat_template or self.system):
            infill = Infill(suffix=self.suffix) if self.suffix else None
            return GenerationRequest(
                prompt=self.prompt, infill=infill, images=images, options=self.options
            )
        messages = _as_instructions(self.system)
        messages.append(Message(role="user", content=self.prompt, images=images))
        return GenerationRequest(messages=messages, options=self.options)


def _as_instructions(system: str) -> list[Message]:
    return [Message(role="system", content=system)] if system else []


def _as_images(encoded: list[str]) -> list[Image]:
    """Ollama's clients send recordings among them."""
    return [
        Image(
            url=f"data:;base64,{data}",
            kind="audio" if _WAV_OR_MP3.match(file_start(data)) else "image",
        )
        for data in encoded
    ]
