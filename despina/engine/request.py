"""A request, the sequences that serve it, and the seams where features attach."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from despina.engine.events import Finish, TokenChosen
from despina.engine.trace import StepRecord
from despina.kv_cache.sequence import CachedRequest, CachedSequence
from despina.protocol.step import Floats, Routes


class Row(NamedTuple):
    """The model's output at one position."""

    logits: Floats
    hidden_state: Floats | None
    routes: Routes | None = None


class Branches(Protocol):
    def fork(self, parent: Sequence) -> Sequence:
        """A new sequence with the parent's tokens, sharing its blocks."""

    def retire(self, sequence: Sequence) -> None:
        """Ends a sequence. A request ends with its last one."""


class Search(Protocol):
    """Turns logits into tokens: independent draws, or beams."""

    def advance(self, sequence: Sequence, row: Row, branches: Branches) -> list[TokenChosen]:
        """Takes the row that follows the sequence's last token, and extends, forks or retires."""


class Guess(NamedTuple):
    token_id: int
    #: Its probability, if the drafter has one.
    confidence: float | None = None


#: Takes the guesses of one depth, and gives those of their sequences that want another.
Offer = Callable[[dict["Sequence", Guess]], list["Sequence"]]


class Drafter(Protocol):
    def propose(self, sequences: list[Sequence], offer: Offer) -> None:
        """Guesses their next tokens, a depth at a time. A wrong one costs only time."""


@dataclass(slots=True)
class RequestStats:
    """What a request has cost so far. Times are `time.monotonic()`."""

    was_admitted: bool = False
    first_step_at: float | None = None
    steps: int = 0
    cached_tokens: int = 0
    #: Of the prompt, cached or computed. A preemption does not lower it.
    processed_tokens: int = 0
    preemptions: int = 0
    recomputed_tokens: int = 0
    drafts_offered: int = 0
    drafts_accepted: int = 0
    #: Of CPU, for its latest row of logits.
    draw_seconds: float = 0.0
    #: Set if a prefill peer computed the prompt.
    transfer_seconds: float | None = None
    #: The request's own share of each step, if it was set to a list.
    timeline: list[StepRecord] | None = None

    def add_step(self, share: StepRecord) -> None:
        self.steps += 1
        if self.first_step_at is None:
            self.first_step_at = share.started_at
        if self.timeline is not None:
            self.timeline.append(share)


@dataclass(eq=False, slots=True)
class Request(CachedRequest):
    id: str
    prompt_ids: list[int]
    max_tokens: int
    search: Search
    stop_token_ids: frozenset[int] = frozenset()
    #: The first of these that has a draft gives it.
    drafters: list[Drafter] = field(default_factory=list)
    #: If set, the prompt is scored too, with this many alternatives for each token.
    prompt_alternatives: int | None = None
    wants_hidden_states: bool = False
    #: If set, the experts of each position from this one on are reported.
    first_routed: int | None = None
    wants_progress: bool = False
    priority: int = 0
    allows_remote_prefill: bool = True
    #: Has another thread give rows to the `prompt_embeds` that reach past a position.
    embed_from: Callable[[int], Future[None]] | None = None
    embedding: Future[None] | None = None

    stats: RequestStats = field(default_factory=RequestStats)
    sequences: list[Sequence] = field(default_factory=list)

    @property
    def first_output(self) -> int:
        """The first position whose row is wanted."""
        if self.prompt_alternatives is not None:
            return 0
        last = len(self.prompt_ids) - 1
        return last if self.first_routed is None else min(self.first_routed, last)

    @property
    def is_being_embedded(self) -> bool:
        return self.embedding is not None and not self.embedding.done()

    def finish_after(self, token_id: int, num_output_tokens: int) -> Finish | None:
        if token_id in self.stop_token_ids:
            return "stop"
        return "length" if num_output_tokens >= self.max_tokens else None


class SchedulingKey(NamedTuple):
    """The lower key is served first, and may take the higher one's blocks."""

    priority: int
    request_serial: int
    sequence_serial: int


@dataclass(eq=False, slots=True, kw_only=True)
class Sequence(CachedSequence):
    """One line of tokens: a choice, or a beam."""

    request: Request = field(kw_only=False)
    scheduling_key: SchedulingKey
    output_ids: list[int] = field(default_factory=list)
    choice: int = 0
    draft_ids: list[int] = field(default_factory=list)
    #: The furthest that it had got when it was preempted.
    num_lost_tokens: int = 0
    #: Kept out of the next step: a pipeline has it in another, or it is not its turn.
    is_held: bool = False
    #: What its next draw needs from another thread.
    awaited: Future[Any] | None = None

    @property
    def is_ready(self) -> bool:
        """False also for a beam that has its logits and waits for the other beams."""
        is_away = self.is_loading or self.is_held or self.is_awaiting
        is_away = is_away or self.request.is_being_embedded
        return self.next_output < len(self.token_ids) and not is_away

    @property
    def is_awaiting(self) -> bool:
        return self.awaited is not None and not self.awaited.done()

    @property
    def num_pending_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def is_decoding(self) -> bool:
        return self.num_pending_tokens == 1 and bool(self.output_ids)

    def append(self, token_id: int) -> None:
        self.token_ids.append(token_id)
        self.output_ids.append(token_id)
