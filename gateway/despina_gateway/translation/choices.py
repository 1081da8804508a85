"""What chat and completions share: replies made of `choices`, and streams made of chunks."""

from abc import abstractmethod
from collections import defaultdict
from typing import Any, ClassVar, Generic, Literal, TypeVar

from pydantic import BaseModel, Field

from despina.errors import RequestError, invalid
from despina.protocol.dialects import names_of_option
from despina.protocol.events import (
    Accepted,
    Delta,
    Done,
    FinishReason,
    PromptProgress,
    PromptScores,
    RankedLogprobs,
    ScoredToken,
    Statistics,
    fold,
    ranked_logprobs,
)
from despina.protocol.limits import MAX_HELD_SCORES
from despina.protocol.messages import SpellChecked
from despina.protocol.options import CountOrSentinel
from despina.protocol.response_format import ResponseFormat
from despina_gateway.errors import openai_error
from despina_gateway.generation import AcceptedGeneration
from despina_gateway.translation.bodies import GenerationBody
from despina_gateway.translation.replies import Omitted, Progress, Translation, new_id, now

_FROM_THE_ENDING = ("loss", "choice_probs", "timeline")


class StreamOptions(SpellChecked):
    include_usage: bool = Field(False, description="End with a chunk that has `usage`.")
    continuous_usage_stats: bool = Field(False, description="Put `usage` in every other one too.")


class ChoicesBody(GenerationBody):
    SPELLINGS: ClassVar = {
        "max_tokens": "max_completion_tokens",
        "structured_outputs": "response_format",
    }

    max_completion_tokens: CountOrSentinel | None = Field(
        None, description="Wins over `max_tokens`."
    )
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    best_of: int | None = Field(None, description="Only if it equals `n`.")
    return_tokens_as_token_ids: bool = Field(
        False, description="In logprobs, write each token as `token_id:N`."
    )

    def translate(self, options: dict[str, Any]) -> None:
        if self.max_completion_tokens is not None:
            options |= dict.fromkeys(names_of_option("max_tokens"), self.max_completion_tokens)
        n = next((options[name] for name in names_of_option("n") if name in options), 1)
        if self.best_of not in (None, n):
            raise invalid("'best_of' must equal 'n'. To search, use 'num_beams'.", "best_of")
        if self.response_format:
            self.response_format.translate(options)


class PromptTokensDetails(BaseModel):
    cached_tokens: int


class CompletionTokensDetails(BaseModel):
    reasoning_tokens: int
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class RunningUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Usage(RunningUsage):
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class Timings(Statistics):
    seed: int = Field(description="Sending this as `seed` repeats the reply.")


def total_usage(accounts: list[Statistics], predicted: bool) -> Usage:
    """`predicted` says that the drafts came from the caller's `prediction`."""
    prompt_tokens = sum(account.prompt_tokens for account in accounts)
    output_tokens = sum(account.output_tokens for account in accounts)
    offered = sum(account.drafts_offered for account in accounts) if predicted else 0
    accepted = sum(account.drafts_accepted for account in accounts) if predicted else 0
    return Usage(
        prompt_tokens=prompt_tokens,
        completion_tokens=output_tokens,
        total_tokens=prompt_tokens + output_tokens,
        prompt_tokens_details=PromptTokensDetails(
            cached_tokens=sum(account.cached_tokens for account in accounts)
        ),
        completion_tokens_details=CompletionTokensDetails(
            reasoning_tokens=sum(account.reasoning_tokens for account in accounts),
            accepted_prediction_tokens=accepted,
            rejected_prediction_tokens=offered - accepted,
        ),
    )


class ReplyChoice(BaseModel):
    index: int
    finish_reason: FinishReason | Literal["function_call"] | None
    stop_reason: Omitted[str | int] = Field(None, description="The caller's stop that matched.")
    token_ids: Omitted[list[int]] = None
    softmax_probs: Omitted[list[float]] = None
    cumulative_logprob: Omitted[float] = None
    routed_experts: Omitted[str] = Field(
        None, description="A .npy file in base64: [positions, layers, experts for each token]."
    )


class PromptFacts(BaseModel):
    prompt_token_ids: Omitted[list[int]] = None
    prompt_logprobs: Omitted[RankedLogprobs] = None


class PromptCounts(BaseModel):
    total: int = Field(description="The prompt's tokens.")
    cache: int = Field(description="Of those, the ones found in the prefix cache.")
    processed: int = Field(description="Those found or computed so far.")
    time_ms: float = Field(description="Since the prompt's first step began.")


class Envelope(BaseModel):
    id: str
    created: int
    model: str
    usage: Omitted[Usage | RunningUsage] = None
    timings: Omitted[Timings] = None
    prompt_progress: Omitted[PromptCounts] = None
    loss: Omitted[list[float]] = None
    choice_probs: Omitted[dict[str, float]] = None
    timeline: Omitted[dict[str, Any]] = None


ChoiceT = TypeVar("ChoiceT", bound=ReplyChoice)


class ChoicesTranslation(Translation, Generic[ChoiceT]):
    """A chunk holds one delta's choice. A plain reply holds each choice's deltas, folded."""

    ID_PREFIX: ClassVar[str]

    def __init__(self, body: ChoicesBody) -> None:
        super().__init__(body.stream)
        self.options = body.options
        self.tokens_as_ids = body.return_tokens_as_token_ids
        self.accepted: dict[int, Accepted] = {}
        self.prompt_scores: dict[int, list[ScoredToken]] = {}
        self._stream_options = body.stream_options
        self.header: dict[str, Any] = {"id": new_id(self.ID_PREFIX), "created": now()}
        self._unfolded: defaultdict[int, list[Delta]] = defaultdict(list)
        self._begun: set[int] = set()
        self._prompt_facts: dict[int, dict[str, Any]] = {}
        self._endings: list[Done] = []
        self._num_output_tokens = 0
        self._num_held_scores = 0
        self._vocab_size = 0

    @abstractmethod
    def choice(self, index: int, delta: Delta, is_first: bool) -> ChoiceT: ...

    @abstractmethod
    def envelope(self, choices: list[ChoiceT], **fields: Any) -> Envelope: ...

    def accept(self, prompt_index: int, generation: AcceptedGeneration) -> None:
        self.header["model"] = generation.model_id
        self.accepted[prompt_index] = generation.accepted
        self._vocab_size = generation.description.vocab_size

    def feed(self, prompt_index: int, event: Progress) -> None:
        if isinstance(event, Delta):
            index = prompt_index * self.options.n + event.choice
            if self.stream:
                self._emit_delta(index, event)
            else:
                self.hold_scores(len(event.token_ids), self.options.logprobs)
                self._unfolded[index].append(event)
        elif isinstance(event, PromptProgress):
            # Many clients read `choices[0]` of every chunk.
            index = prompt_index * self.options.n
            choice = self.choice(index, Delta(type="delta", id=event.id), is_first=False)
            counts = PromptCounts(**dict(event))
            self.emit(self.envelope([choice], **self.header, prompt_progress=counts))
        elif isinstance(event, PromptScores):
            self.prompt_scores[prompt_index] = event.tokens
        else:
            self._endings.append(event)

    async def finish(self) -> None:
        report = self._report()
        if self._stream_options.include_usage:
            report["usage"] = self._usage()
        if self.stream and any(value is not None for value in report.values()):
            self.emit(self.envelope([], **self.header, **report))
        self.emit(b"[DONE]")

    def fail(self, error: RequestError) -> None:
        self.emit(openai_error(error))
        self.emit(b"[DONE]")

    def whole(self) -> Envelope:
        choices = [
            self.choice(index, fold(deltas), is_first=True)
            for index, deltas in sorted(self._unfolded.items())
        ]
        return self.envelope(choices, **self.header, **self._report(), usage=self._usage())

    def hold_scores(self, num_tokens: int, num_top: int | None) -> None:
        if num_top is not None:
            self._num_held_scores += num_tokens * (1 + min(num_top, self._vocab_size))
        if self._num_held_scores > MAX_HELD_SCORES:
            raise invalid(
                f"The reply would hold more than {MAX_HELD_SCORES:,} logprobs. Ask for fewer "
                "alternatives, choices or prompts.",
                "logprobs",
            )

    def next_choice(self, index: int, delta: Delta) -> ChoiceT:
        is_first = index not in self._begun
        self._begun.add(index)
        return self.choice(index, delta, is_first)

    def choice_fields(self, index: int, delta: Delta) -> dict[str, Any]:
        return {
            "index": index,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            "token_ids": delta.token_ids if self.options.return_token_ids else None,
            "softmax_probs": delta.softmax_probs,
            "cumulative_logprob": delta.cumulative_logprob,
            "routed_experts": delta.routed_experts,
        }

    def prompt_facts(self, prompt_index: int, num_top: int | None) -> dict[str, Any]:
        """Made once, though every choice of the prompt repeats them."""
        if prompt_index not in self._prompt_facts:
            ids = self.accepted[prompt_index].prompt_token_ids
            scores = self.prompt_scores.get(prompt_index, [])
            self._prompt_facts[prompt_index] = {
                "prompt_token_ids": ids if self.options.return_token_ids else None,
                "prompt_logprobs": None if num_top is None else ranked_logprobs(scores, num_top),
            }
        return self._prompt_facts[prompt_index]

    def _emit_delta(self, index: int, delta: Delta) -> None:
        self._num_output_tokens += len(delta.token_ids)
        if not self._shows_something(delta):
            return
        choice = self.next_choice(index, delta)
        self.emit(self.envelope([choice], **self.header, usage=self._running_usage()))

    def _shows_something(self, delta: Delta) -> bool:
        """A token adds no text while it is part of a character, or could become a stop."""
        return bool(
            delta.text
            or delta.reasoning
            or delta.tool_calls
            or delta.finish_reason
            or delta.logprobs
            or delta.softmax_probs
            or self.options.return_token_ids
        )

    def _running_usage(self) -> RunningUsage | None:
        if not self._stream_options.continuous_usage_stats:
            return None
        prompt_tokens = sum(accepted.prompt_tokens for accepted in self.accepted.values())
        return RunningUsage(
            prompt_tokens=prompt_tokens,
            completion_tokens=self._num_output_tokens,
            total_tokens=prompt_tokens + self._num_output_tokens,
        )

    def _usage(self) -> Usage:
        accounts = [done.statistics for done in self._endings]
        return total_usage(accounts, predicted=bool(self.options.prediction))

    def _report(self) -> dict[str, Any]:
        """These are refused for a list of prompts, so there is one ending to report on."""
        done = self._endings[0]
        report: dict[str, Any] = {name: getattr(done, name) for name in _FROM_THE_ENDING}
        if self.options.return_timings:
            report["timings"] = Timings(**dict(done.statistics), seed=self.accepted[0].seed)
        return report
