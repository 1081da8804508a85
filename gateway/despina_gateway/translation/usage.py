"""A request's account, as chat and completions report it."""

from pydantic import BaseModel, Field

from despina.protocol.events import Statistics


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
