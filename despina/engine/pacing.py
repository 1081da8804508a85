"""Decides how long each draft is, from what drafts have been measured to cost and to gain.

One more token is drafted while its chance of being accepted, times what a token of this step
takes so far, exceeds the time to guess and verify it. Timing shapes only drafts, never an answer.
"""

import logging
from collections import defaultdict, deque
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from statistics import median_low
from time import monotonic
from typing import NamedTuple
from weakref import WeakKeyDictionary

from despina.engine.request import Drafter, Guess, Sequence
from despina.protocol.replies import Totals

logger = logging.getLogger(__name__)

#: The weight of the latest sample in a moving average.
_RECENCY = 0.05
_FIRST_ACCEPTANCE = 0.7
#: Until that is measured, a step is taken to cost as much as this many more rows would.
_ROWS_PER_STEP = 12
#: A pair of steps counts once for each row by which they differ, as noise then matters less.
_MOST_VOTES = 8
#: A drafter that seems not to pay may lose this share of the time, to show that it now does.
_PROBE_SHARE = 0.005
#: Whatever the estimates say, drafts lose no more than this share of the time, plus the reserve.
_LOSS_SHARE = 0.02
#: Enough for a draft model to read a long prompt, which it repays only later.
_RESERVE_SECONDS = 10.0


class _Step(NamedTuple):
    #: Those that were generating.
    num_sequences: int
    num_drafted: int
    num_accepted: int
    drafting_seconds: float
    other_seconds: float


class _StepCosts:
    """What a step without prompts costs, at one size of crowd. Medians keep out the odd stall."""

    def __init__(self) -> None:
        #: What one more row adds.
        self.row_seconds = 0.0
        #: What a generated token takes without drafts.
        self.token_seconds = 0.0
        self._slopes: deque[float] = deque(maxlen=128)
        self._plain_samples: deque[float] = deque(maxlen=5)
        self._latest: _Step | None = None

    @property
    def longest_draft(self) -> int:
        """Drafts grow as their cost becomes known, and growing is what measures it."""
        return 2 + len(self._slopes)

    def add(self, step: _Step) -> None:
        if self._latest:
            self._compare(self._latest, step)
        self._latest = step
        crowd = step.num_sequences
        # A long draft says little of a step without one, since the first rows cost the least.
        if step.num_drafted <= crowd or not self._plain_samples:
            plain_seconds = step.other_seconds - step.num_drafted * self.row_seconds
            self._plain_samples.append(max(0.0, plain_seconds) / crowd)
            self.token_seconds = median_low(self._plain_samples)

        guess = self.token_seconds * crowd / (_ROWS_PER_STEP + crowd)
        slopes = sorted([*self._slopes, *[guess] * _MOST_VOTES])
        # Above the median, so that noise makes drafts shorter and not longer.
        self.row_seconds = max(0.0, slopes[2 * len(slopes) // 3])

    def _compare(self, before: _Step, after: _Step) -> None:
        """The context and the machine's load drift, so only like steps in a row are compared."""
        more_rows = after.num_drafted - before.num_drafted
        if more_rows and after.num_sequences == before.num_sequences:
            slope = (after.other_seconds - before.other_seconds) / more_rows
            # No row costs twice what a whole token does. One of the steps was held up.
            if abs(slope) < 2 * self.token_seconds:
                self._slopes += [slope] * min(abs(more_rows), _MOST_VOTES)


@dataclass(slots=True)
class _Record:
    """How one drafter has been doing."""

    probe_at: float
    #: Of guesses whose forerunners were all right.
    acceptance: float = _FIRST_ACCEPTANCE
    #: How much more often it is right than it expects to be.
    underconfidence: float = 0.0
    num_judged: int = 0
    #: The least of these is a guess's cost. Others include reading what came since the last draft.
    guess_seconds: deque[float] = field(default_factory=lambda: deque([0.0], maxlen=4))

    def chance_of(self, guess: Guess) -> float:
        if guess.confidence is None:
            return self.acceptance
        return min(guess.confidence + self.underconfidence, 1.0)

    def judge(self, guesses: list[Guess], token_ids: list[int]) -> None:
        for guess, token_id in zip(guesses, token_ids, strict=False):
            is_right = guess.token_id == token_id
            self.num_judged += 1
            weight = max(_RECENCY, 1 / (self.num_judged + 2))
            self.acceptance += weight * (is_right - self.acceptance)
            if guess.confidence is not None:
                self.underconfidence += weight * (
                    is_right - guess.confidence - self.underconfidence
                )
            if not is_right:
                return


class _PendingDraft(NamedTuple):
    record: _Record
    position: int
    #: The last may have been left out of the draft. The next token judges it all the same.
    guesses: list[Guess]


class DraftPacer:
    """Each step calls `propose` and then `learn`. With `fixed_length`, costs are ignored."""

    def __init__(self, fixed_length: int | None, totals: Totals) -> None:
        self._totals = totals
        self._counted = (0, 0)
        self._fixed_length = fixed_length
        #: By the bit length of the number of sequences.
        self._costs: defaultdict[int, _StepCosts] = defaultdict(_StepCosts)
        self._records: WeakKeyDictionary[Drafter, _Record] = WeakKeyDictionary()
        self._pending_drafts: dict[Sequence, _PendingDraft] = {}
        self._drafting_seconds = 0.0
        self._reserve = _RESERVE_SECONDS
        self._is_overdrawn = False

    def propose(self, generating: list[Sequence]) -> None:
        """Sets each sequence's `draft_ids`."""
        began_at = monotonic()
        for sequence, (record, position, guesses) in list(self._pending_drafts.items()):
            if (drawn := sequence.token_ids[position:]) or not sequence.is_admitted:
                record.judge(guesses, drawn)
                del self._pending_drafts[sequence]
        for sequence in generating:
            try:
                sequence.draft_ids = self._draft(sequence, len(generating))
            except Exception:
                logger.exception("A drafter failed, so its request goes on without drafts")
                sequence.request.drafters = []
        self._drafting_seconds += monotonic() - began_at

    def learn(self, seconds: float, num_generating: int, has_prompts: bool) -> None:
        drafted, accepted = self._counted
        self._counted = (self._totals.drafts_offered, self._totals.drafts_accepted)
        step = _Step(
            num_sequences=num_generating,
            num_drafted=self._counted[0] - drafted,
            num_accepted=self._counted[1] - accepted,
            drafting_seconds=self._drafting_seconds,
            other_seconds=seconds - self._drafting_seconds,
        )
        self._drafting_seconds = 0.0
        costs = self._costs[num_generating.bit_length()]
        if not has_prompts:
            costs.add(step)
        gain = step.num_accepted * costs.token_seconds
        loss = step.drafting_seconds + step.num_drafted * costs.row_seconds
        self._reserve += gain - loss + _LOSS_SHARE * seconds
        # It refills completely, since a prompt that the draft model reads by half is time wasted.
        if self._reserve >= _RESERVE_SECONDS:
            self._reserve, self._is_overdrawn = _RESERVE_SECONDS, False
        elif self._reserve < 0:
            self._is_overdrawn = True

    def _draft(self, sequence: Sequence, crowd: int) -> list[int]:
        request = sequence.request
        # The step yields one token more than its draft.
        room = request.max_tokens - len(sequence.output_ids) - 1
        room = max(0, min(room, self._fixed_length or request.max_draft_tokens))
        for drafter in request.drafters:
            if self._fixed_length:
                with closing(drafter.guess(sequence)) as guesses:
                    draft = [guess.token_id for guess in islice(guesses, room)]
            else:
                draft = self._paying_draft(sequence, drafter, room, crowd)
            if draft:
                return draft
        return []

    def _paying_draft(
        self, sequence: Sequence, drafter: Drafter, room: int, crowd: int
    ) -> list[int]:
        costs = self._costs[crowd.bit_length()]
        if self._is_overdrawn or not costs.token_seconds:
            return []
        began_at = monotonic()
        if (record := self._records.get(drafter)) is None:
            rest = costs.row_seconds * crowd / _PROBE_SHARE
            record = self._records[drafter] = _Record(probe_at=began_at + rest)

        chances = [1.0]  # That the draft is right up to each of its tokens.

        def spent() -> float:
            return monotonic() - began_at + (len(chances) - 1) * costs.row_seconds

        def pays(chance: float, guess_seconds: float) -> bool:
            seconds_per_token = (costs.token_seconds + spent()) / sum(chances)
            return chance * seconds_per_token > costs.row_seconds + guess_seconds

        def should_guess() -> bool:
            return pays(chances[-1] * record.acceptance, min(record.guess_seconds))

        is_probe = began_at >= record.probe_at and not should_guess()
        room = min(room, 1 if is_probe else costs.longest_draft)
        made: list[Guess] = []
        with closing(drafter.guess(sequence)) as guesses:
            while len(made) < room and (is_probe or should_guess()):
                asked_at = monotonic()
                if (guess := next(guesses, None)) is None:
                    break
                record.guess_seconds.append(monotonic() - asked_at)
                made.append(guess)
                chance = chances[-1] * record.chance_of(guess)
                if not (is_probe or pays(chance, 0)):
                    break
                chances.append(chance)
        if made:
            self._pending_drafts[sequence] = _PendingDraft(record, len(sequence.token_ids), made)
            expected_loss = spent() - sum(chances[1:]) * costs.token_seconds
            record.probe_at = began_at + expected_loss * crowd / _PROBE_SHARE
        return [guess.token_id for guess in made[: len(chances) - 1]]
