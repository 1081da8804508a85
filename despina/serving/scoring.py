"""The engine's scores, with the text that callers want beside them."""

from typing import TypeVar

from despina.engine.scores import Score
from despina.protocol.events import LOWEST_LOGPROB, ScoredToken, TokenScore
from despina.text import Tokenizer

Kind = TypeVar("Kind", bound=TokenScore)


def scored_token(score: Score, tokenizer: Tokenizer) -> ScoredToken:
    top = [
        _spelled(TokenScore, tokenizer, token_id, logprob, rank)
        for rank, (token_id, logprob) in enumerate(score.top, start=1)
    ]
    token = _spelled(ScoredToken, tokenizer, score.token_id, score.logprob, score.rank)
    token.top = top
    return token


def unscored_token(token_id: int, tokenizer: Tokenizer) -> ScoredToken:
    return _spelled(ScoredToken, tokenizer, token_id, None, None)


def _spelled(
    kind: type[Kind],
    tokenizer: Tokenizer,
    token_id: int,
    logprob: float | None,
    rank: int | None,
) -> Kind:
    utf8 = tokenizer.token_bytes(token_id)
    return kind(
        token_id=token_id,
        text=utf8.decode(errors="replace"),
        utf8=list(utf8),
        logprob=None if logprob is None else max(logprob, LOWEST_LOGPROB),
        rank=rank,
    )
