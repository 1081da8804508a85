"""Decides how long each draft is, from what drafts have been measured to cost and to gain.

One more token is drafted while its chance of being accepted, times what a token of this step
takes so far, exceeds the time to guess and verify it. Timing shapes only drafts, never an answer.
"""

import logging
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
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
_LONGEST_DRAFT = 16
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
        return min(2 + len(self._slopes), _LONGEST_DRAFT)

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
    #: The least of these is a pass's cost. Others include reading what came since the last draft.
    pass_seconds: deque[float] = field(default_factory=lambda: deque([0.0], maxlen=4))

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


class _PacedBatch:
    """One drafter's drafts for one step. They grow together, while another depth pays."""

    def __init__(self, sequences: list[Sequence], record: _Record, costs: _StepCosts) -> None:
        self.began_at = self._asked_at = monotonic()
        self.guesses: defaultdict[Sequence, list[Guess]] = defaultdict(list)
        self._record = record
        self._costs = costs
        #: That each draft is right up to its end.
        self._chances = dict.fromkeys(sequences, 1.0)
        self._num_rows = 0
        self._expected_accepted = 0.0
        self._is_probe = False
        self._is_probe = self.began_at >= record.probe_at and not self.wanting_more(sequences)

    def offer(self, guesses: dict[Sequence, Guess]) -> list[Sequence]:
        if guesses:
            self._record.pass_seconds.append(monotonic() - self._asked_at)
        grown = []
        for sequence, guess in guesses.items():
            self.guesses[sequence].append(guess)
            chance = self._chances[sequence] * self._record.chance_of(guess)
            if self._is_probe or self._gain(chance) > 0:
                sequence.draft_ids.append(guess.token_id)
                self._chances[sequence] = chance
                self._expected_accepted += chance
                self._num_rows += 1
                grown.append(sequence)
        self._asked_at = monotonic()
        return [] if self._is_probe else self.wanting_more(grown)

    def wanting_more(self, sequences: list[Sequence]) -> list[Sequence]:
        """Those whose next guess is worth its row, if together they are worth a pass."""
        if self._is_probe:
            return sequences
        gains = {
            each: gain
            for each in sequences
            if len(each.draft_ids) < _room(each, self._costs.longest_draft)
            and (gain := self._gain(self._chances[each] * self._record.acceptance)) > 0
        }
        return list(gains) if sum(gains.values()) > min(self._record.pass_seconds) else []

    def expected_loss(self) -> float:
        return self._spent() - self._expected_accepted * self._costs.token_seconds

    def _gain(self, chance: float) -> float:
        """The seconds that one more row saves, if it has this chance of being accepted."""
        count = len(self._chances)
        seconds = count * self._costs.token_seconds + self._spent()
        return chance * seconds / (count + self._expected_accepted) - self._costs.row_seconds

    def _spent(self) -> float:
        return monotonic() - self.began_at + self._num_rows * self._costs.row_seconds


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
            sequence.draft_ids = []
        for drafter, sequences in _batches(generating):
            try:
                if self._fixed_length:
                    drafter.propose(sequences, partial(_take_up_to, self._fixed_length))
                else:
                    self._draft_what_pays(drafter, sequences, len(generating))
            except Exception:
                logger.exception("A drafter failed, so its requests go on without drafts")
                for sequence in sequences:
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

    def _draft_what_pays(self, drafter: Drafter, sequences: list[Sequence], crowd: int) -> None:
        costs = self._costs[crowd.bit_length()]
        if self._is_overdrawn or not costs.token_seconds:
            return
        # A request's own drafter has only its share of the time for probes.
        probe_share = _PROBE_SHARE * len(sequences) / crowd
        if (record := self._records.get(drafter)) is None:
            rest = costs.row_seconds * len(sequences) / probe_share
            record = self._records[drafter] = _Record(probe_at=monotonic() + rest)
        batch = _PacedBatch(sequences, record, costs)
        if wanted := batch.wanting_more(sequences):
            drafter.propose(wanted, batch.offer)
        for sequence, guesses in batch.guesses.items():
            self._pending_drafts[sequence] = _PendingDraft(record, len(sequence.token_ids), guesses)
            record.probe_at = batch.began_at + batch.expected_loss() / probe_share


def _take_up_to(length: int, guesses: dict[Sequence, Guess]) -> list[Sequence]:
    for sequence, guess in guesses.items():
        sequence.draft_ids.append(guess.token_id)
    return [each for each in guesses if len(each.draft_ids) < _room(each, length)]


def _room(sequence: Sequence, longest: int) -> int:
    """The step yields one token more than its draft."""
    return min(longest, sequence.request.max_tokens - len(sequence.output_ids) - 1)


def _batches(sequences: list[Sequence]) -> Iterator[tuple[Drafter, list[Sequence]]]:
    """Each drafter, with those for which none before it had a draft.

    Places are counted from the end, where the drafter that all requests share is.
    """
    for place in range(max((len(each.request.drafters) for each in sequences), default=0), 0, -1):
        batches: defaultdict[Drafter, list[Sequence]] = defaultdict(list)
        for each in sequences:
            if len(each.request.drafters) >= place and not each.draft_ids and _room(each, 1) > 0:
                batches[each.request.drafters[-place]].append(each)
        yield from batches.items()
