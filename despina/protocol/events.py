"""What a decoder says. A generation is `Accepted`, `Delta`*, then `Done`.

On request, `PromptProgress`* and `PromptScores` come before the deltas.
`Failed` may take the place of any of them, and is then the last. A plain reply is this stream,
folded.
"""

from itertools import groupby
from typing import Annotated, Any, Literal, Protocol

from pydantic import BaseModel, Field, TypeAdapter

from despina.errors import ErrorCode, RequestError
from despina.protocol.replies import Embeddings, Result
from despina.protocol.speech import Heard, Segment

FinishReason = Literal["stop", "length", "tool_calls"]

#: JSON has no minus infinity; OpenAI writes this in its place.
LOWEST_LOGPROB = -9999.0


class TokenScore(BaseModel):
    token_id: int
    text: str = Field(description="The token's bytes as text, with U+FFFD for a part character.")
    utf8: list[int]
    logprob: float | None = Field(description="None only for a prompt's first token.")
    rank: int | None


class ScoredToken(TokenScore):
    top: list[TokenScore] = Field([], description="The likeliest tokens here, best first.")


class RankedLogprob(BaseModel):
    logprob: float | None
    rank: int | None
    decoded_token: str


#: vLLM's shape: for each position, its token and then its rivals, by id. A prompt's first is None.
RankedLogprobs = list[dict[int, RankedLogprob] | None]


def ranked_logprobs(tokens: list[ScoredToken], num_top: int | None = None) -> RankedLogprobs:
    def ranked(token: ScoredToken) -> dict[int, RankedLogprob]:
        return {
            score.token_id: RankedLogprob(
                logprob=score.logprob, rank=score.rank, decoded_token=score.text
            )
            for score in [token, *token.top[:num_top]]
        }

    return [None if token.logprob is None else ranked(token) for token in tokens]


class ToolCallDelta(BaseModel):
    index: int
    id: str | None = Field(None, description="Only on a call's first delta, like `name`.")
    name: str | None = None
    arguments: str = ""


class Statistics(BaseModel):
    """One request's account. The prompt counts once, however many choices there are."""

    prompt_tokens: int = Field(description="The prompt's length.")
    cached_tokens: int = Field(0, description="Of those, the ones found in the prefix cache.")
    task_prefix_tokens: int = Field(0, description="Of those, the ones from the task's prompt.")
    output_tokens: int = Field(0, description="Generated, over all choices.")
    reasoning_tokens: int = Field(0, description="Of those, the ones in think blocks.")
    total_ms: float = Field(0, description="From arrival at the decoder to the end.")
    wait_ms: float = Field(0, description="From arrival to the first step.")
    first_token_ms: float = Field(0, description="From arrival to the first token.")
    steps: int = Field(0, description="Engine steps that the request took part in.")
    preemptions: int = Field(0, description="Times that it lost its blocks to another request.")
    recomputed_tokens: int = Field(0, description="Tokens computed again because of that.")
    drafts_offered: int = Field(0, description="Draft tokens that were verified.")
    drafts_accepted: int = Field(0, description="Of those, the right ones.")
    pd_sep: bool = Field(False, description="A prefill peer computed the prompt.")
    transfer_ms: float = Field(0, description="From asking that peer to having its last block.")
    global_request_id: int | None = Field(None, description="The option of that name.")


class Accepted(BaseModel):
    """The request is valid and queued; until now a failure could still be an HTTP status."""

    type: Literal["accepted"]
    id: str
    prompt_tokens: int
    seed: int
    prompt_text: str | None = None
    prompt_token_ids: list[int] | None = None


class PromptProgress(BaseModel):
    """Follows each step that computed some of the prompt, when `return_progress` is set."""

    type: Literal["prompt_progress"]
    id: str
    total: int
    cache: int
    processed: int
    time_ms: float


class PromptScores(BaseModel):
    """One entry for each of the prompt's tokens, when `prompt_logprobs` is set."""

    type: Literal["prompt_scores"]
    id: str
    tokens: list[ScoredToken]


class Delta(BaseModel):
    """What one choice gained. Every choice's last delta, and no other, has a `finish_reason`."""

    type: Literal["delta"]
    id: str
    choice: int = 0
    token_ids: list[int] = []
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] | None = None
    segments: list[Segment] | None = Field(None, description="Of a transcript.")
    logprobs: list[ScoredToken] | None = Field(None, description="One for each of `token_ids`.")
    softmax_probs: list[float] | None = None
    cumulative_logprob: float | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = Field(None, description="The caller's stop that matched.")
    routed_experts: str | None = Field(None, description="With the finish: a .npy file in base64.")
    cached_tokens: int = Field(0, description="On a choice's first delta, as in `Statistics`.")
    tensors: dict[str, Any] | None = Field(
        None, exclude=True, description="Arrays for a direct caller. They are never encoded."
    )


def fold(deltas: list[Delta]) -> Delta:
    """One choice's deltas as the single delta that says it all."""
    calls = [piece for delta in deltas for piece in delta.tool_calls or []]
    logprobs = [token for delta in deltas for token in delta.logprobs or []]
    probabilities = [value for delta in deltas for value in delta.softmax_probs or []]
    return deltas[-1].model_copy(
        update={
            "token_ids": [token_id for delta in deltas for token_id in delta.token_ids],
            "text": "".join(delta.text for delta in deltas),
            "reasoning": "".join(delta.reasoning for delta in deltas),
            "tool_calls": _fold_calls(calls) or None,
            "segments": [each for delta in deltas for each in delta.segments or []] or None,
            "logprobs": logprobs or None,
            "softmax_probs": probabilities or None,
        }
    )


def _fold_calls(pieces: list[ToolCallDelta]) -> list[ToolCallDelta]:
    """A call's pieces are never interleaved with another's."""
    calls = [list(call) for _, call in groupby(pieces, key=lambda piece: piece.index)]
    return [
        call[0].model_copy(update={"arguments": "".join(piece.arguments for piece in call)})
        for call in calls
    ]


class Done(BaseModel):
    type: Literal["done"]
    id: str
    statistics: Statistics
    loss: list[float] | None = None
    choice_probs: dict[str, float] | None = None
    timeline: dict[str, Any] | None = None
    heard: Heard | None = None


class ModelError(RequestError):
    """A failure that a model has reported itself, and so has in its records."""


class Failed(BaseModel):
    type: Literal["failed"]
    id: str
    code: ErrorCode
    message: str
    param: str | None = None

    @classmethod
    def of(cls, id: str, error: RequestError) -> "Failed":
        return cls(type="failed", id=id, code=error.code, message=error.message, param=error.param)

    def as_error(self) -> ModelError:
        return ModelError(self.code, self.message, self.param)


class Embedded(BaseModel):
    """The vectors that one run of an embedder has made for a request."""

    type: Literal["embedded"]
    id: str
    vectors: dict[int, str] = Field(description="By input. Each is as in `Embeddings`.")
    prompt_tokens: int
    is_last: bool


def joined(parts: list[Embedded]) -> Embeddings:
    vectors = {index: vector for part in parts for index, vector in part.vectors.items()}
    return Embeddings(
        kind="embeddings",
        vectors=[vectors[index] for index in range(len(vectors))],
        prompt_tokens=sum(part.prompt_tokens for part in parts),
    )


class Reply(BaseModel):
    """The answer to a query."""

    type: Literal["reply"]
    result: Result = Field(discriminator="kind")


GenerationEvent = Accepted | PromptProgress | PromptScores | Delta | Done | Failed
EmbeddingEvent = Embedded | Failed
Event = GenerationEvent | Embedded | Reply


class EmbeddingSink(Protocol):
    def send(self, events: list[EmbeddingEvent]) -> None:
        """It may be called from any thread."""


_EVENTS: TypeAdapter[list[Event]] = TypeAdapter(list[Annotated[Event, Field(discriminator="type")]])


def encode_events(events: list[Event]) -> bytes:
    """An empty list is a heartbeat. Defaults are left out, which is why tags have none."""
    return _EVENTS.dump_json(events, exclude_defaults=True)


def decode_events(payload: bytes) -> list[Event]:
    return _EVENTS.validate_json(payload)
