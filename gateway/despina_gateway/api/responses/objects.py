"""A response, as it is sent and stored."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from despina.protocol.events import Statistics
from despina_gateway.api.responses.request import ReasoningSettings, TextSettings
from despina_gateway.api.responses.tools import ResponseToolChoice
from despina_gateway.translation.logprobs import TokenLogprob

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class OutputText(BaseModel):
    type: Literal["output_text"] = "output_text"
    text: str
    annotations: tuple[()] = ()
    logprobs: list[TokenLogprob]


class ReasoningText(BaseModel):
    type: Literal["reasoning_text"] = "reasoning_text"
    text: str


class MessageOutput(BaseModel):
    type: Literal["message"] = "message"
    id: str
    status: ItemStatus
    role: Literal["assistant"] = "assistant"
    content: list[OutputText]


class ReasoningOutput(BaseModel):
    type: Literal["reasoning"] = "reasoning"
    id: str
    status: ItemStatus
    summary: tuple[()] = ()
    content: list[ReasoningText]


class CallOutput(BaseModel):
    """A tool call. Its other members depend on its type."""

    model_config = ConfigDict(extra="allow")

    type: str
    id: str
    status: ItemStatus
    call_id: str


OutputItem = MessageOutput | ReasoningOutput | CallOutput


class InputTokensDetails(BaseModel):
    cached_tokens: int
    cache_write_tokens: int = Field(0, description="Always 0: caching costs nothing extra.")


class OutputTokensDetails(BaseModel):
    reasoning_tokens: int


class ResponseUsage(BaseModel):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int

    @classmethod
    def of(cls, account: Statistics) -> "ResponseUsage":
        return cls(
            input_tokens=account.prompt_tokens,
            input_tokens_details=InputTokensDetails(cached_tokens=account.cached_tokens),
            output_tokens=account.output_tokens,
            output_tokens_details=OutputTokensDetails(reasoning_tokens=account.reasoning_tokens),
            total_tokens=account.prompt_tokens + account.output_tokens,
        )


class IncompleteDetails(BaseModel):
    reason: Literal["max_output_tokens"] = "max_output_tokens"


class ResponseFailure(BaseModel):
    code: Literal["server_error"] = "server_error"
    message: str


class Response(BaseModel):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    completed_at: int | None = None
    model: str
    status: ItemStatus | Literal["failed"] = "in_progress"
    incomplete_details: IncompleteDetails | None = None
    error: ResponseFailure | None = None
    output: list[OutputItem] = []
    usage: ResponseUsage | None = None
    store: bool = Field(description="False also when it was too large to keep.")

    # Repeated from the request
    instructions: str | None
    previous_response_id: str | None
    max_output_tokens: int | None
    text: TextSettings
    tools: list[dict[str, Any]] = Field(description="Less the hosted ones.")
    tool_choice: ResponseToolChoice
    reasoning: ReasoningSettings
    top_logprobs: int
    metadata: dict[str, Any]
    truncation: Literal["auto", "disabled"]
    parallel_tool_calls: bool
    temperature: float | None = Field(description="Null where the model's default applied.")
    top_p: float | None


class DeletedResponse(BaseModel):
    id: str
    object: Literal["response"] = "response"
    deleted: Literal[True] = True


class InputTokenCount(BaseModel):
    object: Literal["response.input_tokens"] = "response.input_tokens"
    input_tokens: int
