"""Scored tokens, in the two shapes of OpenAI's APIs."""

from pydantic import BaseModel, Field

from despina.protocol.events import ScoredToken, TokenScore


class TopLogprob(BaseModel):
    token: str
    logprob: float | None
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(BaseModel):
    content: list[TokenLogprob]
    refusal: None = None


class LegacyLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float | None] | None]
    text_offset: list[int] = Field(description="Where each token starts in the choice's text.")


def token_logprobs(tokens: list[ScoredToken], as_ids: bool = False) -> list[TokenLogprob]:
    return [
        TokenLogprob(
            token=_label(token, as_ids),
            logprob=token.logprob,
            bytes=token.utf8,
            top_logprobs=[
                TopLogprob(token=_label(rival, as_ids), logprob=rival.logprob, bytes=rival.utf8)
                for rival in token.top
            ],
        )
        for token in tokens
    ]


def legacy_logprobs(
    tokens: list[ScoredToken], offsets: list[int], num_top: int, as_ids: bool
) -> LegacyLogprobs:
    def top(token: ScoredToken) -> dict[str, float | None]:
        scores: dict[str, float | None] = {}
        for score in [*token.top[:num_top], token]:
            scores.setdefault(_label(score, as_ids), score.logprob)
        return scores

    return LegacyLogprobs(
        tokens=[_label(token, as_ids) for token in tokens],
        token_logprobs=[token.logprob for token in tokens],
        top_logprobs=[None if token.logprob is None else top(token) for token in tokens],
        text_offset=offsets,
    )


def text_offsets(tokens: list[ScoredToken], start: int) -> list[int]:
    """Where each token starts, in characters, and last where the final one ends."""
    offsets = [start]
    for token in tokens:
        # Every byte but a continuation byte, 0b10xxxxxx, starts a character.
        offsets.append(offsets[-1] + sum(byte >> 6 != 0b10 for byte in token.utf8))
    return offsets


def _label(token: TokenScore, as_ids: bool) -> str:
    if as_ids:
        return f"token_id:{token.token_id}"
    try:
        bytes(token.utf8).decode()
    except UnicodeDecodeError:
        # OpenAI's spelling. As U+FFFD, all parts of characters would look alike.
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.utf8)
    return token.text
