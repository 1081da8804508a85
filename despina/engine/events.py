"""What a step yields. Every request ends with exactly one `Ended`."""

from dataclasses import dataclass, field
from typing import Literal

from despina.engine.scores import Score
from despina.errors import RequestError
from despina.protocol.step import Floats, Routes

Finish = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class PromptAdvanced:
    """More of the prompt is computed than ever before. The request's statistics say how much."""

    request_id: str


@dataclass(frozen=True, slots=True)
class PromptScored:
    """The scores of the prompt's next few tokens. Its first token has none."""

    request_id: str
    scores: list[Score]
    #: For a request that wants them, those of the positions before these tokens.
    routes: list[Routes] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class TokenChosen:
    request_id: str
    choice: int
    token_id: int
    finish: Finish | None = None
    score: Score | None = None
    collected: dict[str, Floats] = field(default_factory=dict)
    #: Those of the position before the token.
    routes: Routes | None = None


@dataclass(frozen=True, slots=True)
class Ended:
    request_id: str
    error: RequestError | None = None


EngineEvent = PromptAdvanced | PromptScored | TokenChosen | Ended
