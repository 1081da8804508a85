"""Beam search, by the rules of Transformers with `early_stopping=False`.

Each beam is a sequence, and beams share blocks until one of them writes. A beam that has its
logits waits for the others, so they need not run in the same step.
"""

import math
from dataclasses import dataclass, field
from itertools import filterfalse, islice
from typing import NamedTuple

from despina.engine.events import Finish, TokenChosen
from despina.engine.processors import LogitsProcessor
from despina.engine.request import Branches, Request, Row, Sequence
from despina.engine.sampler import nothing_allowed_error
from despina.engine.scores import Score, best_ids, log_softmax, score_tokens


class _Path(NamedTuple):
    """A beam's latest token, linked to the ones before it."""

    before: "_Path | None"
    score: Score
    length: int
    #: The sum of the logprobs after the processors, which is what beams are ranked by.
    total: float
    finish: Finish | None


@dataclass(slots=True)
class BeamSearch:
    width: int
    num_returned: int
    length_penalty: float
    processors: list[LogitsProcessor]
    num_alternatives: int = 0
    _paths: dict[Sequence, _Path] = field(default_factory=dict)
    _offers: dict[Sequence, list[_Path]] = field(default_factory=dict)
    _finished: list[_Path] = field(default_factory=list)

    def advance(self, sequence: Sequence, row: Row, branches: Branches) -> list[TokenChosen]:
        request = sequence.request
        self._offers[sequence] = self._continuations(sequence, row)
        if len(self._offers) < len(request.sequences):
            return []

        # In the beams' own order, so that a tie never depends on which of them ran first.
        offers = [(beam, path) for beam in request.sequences for path in self._offers[beam]]
        offers.sort(key=lambda offer: -offer[1].total)
        self._offers.clear()
        self._finished += [path for _, path in offers[: self.width] if path.finish]
        self._finished = sorted(self._finished, key=self._merit, reverse=True)[: self.width]

        survivors = [(beam, path) for beam, path in offers if not path.finish][: self.width]
        if survivors and not self._could_improve(survivors[0][1]):
            survivors = []
        self._regrow(request, survivors, branches)
        return [] if survivors else self._results(request)

    def _continuations(self, sequence: Sequence, row: Row) -> list[_Path]:
        request, before = sequence.request, self._paths.get(sequence)
        logprobs = log_softmax(row.logits)
        for process in self.processors:
            process(logprobs, sequence.output_ids)
        # Enough that `width` of them go on, however many are stop tokens.
        best = best_ids(logprobs, self.width + len(request.stop_token_ids)).tolist()
        going_on = islice(filterfalse(request.stop_token_ids.__contains__, best), self.width)
        # A stop token below the first `width` could never finish a beam.
        offered = dict.fromkeys([*best[: self.width], *going_on])
        token_ids = [each for each in offered if logprobs[each] > -math.inf]
        length = len(sequence.output_ids) + 1
        return [
            _Path(
                before,
                score,
                length,
                (before.total if before else 0.0) + float(logprobs[score.token_id]),
                request.finish_after(score.token_id, length),
            )
            for score in score_tokens(row.logits, token_ids, self.num_alternatives)
        ]

    def _merit(self, path: _Path) -> float:
        return path.total / math.pow(path.length, self.length_penalty)

    def _could_improve(self, best: _Path) -> bool:
        if len(self._finished) < self.width:
            return True
        return self._merit(best) > self._merit(self._finished[-1])

    def _regrow(
        self, request: Request, survivors: list[tuple[Sequence, _Path]], branches: Branches
    ) -> None:
        """Every survivor is a fork of its parent, so blocks are copied only where paths part."""
        parents = request.sequences.copy()
        self._paths = {branches.fork(parent): path for parent, path in survivors}
        for beam, path in self._paths.items():
            beam.append(path.score.token_id)
        for parent in parents:
            branches.retire(parent)

    def _results(self, request: Request) -> list[TokenChosen]:
        if len(self._finished) < self.num_returned:
            raise nothing_allowed_error()
        tokens = []
        for choice, last in enumerate(self._finished[: self.num_returned]):
            paths = [last]
            while paths[-1].before is not None:
                paths.append(paths[-1].before)
            tokens += [
                TokenChosen(request.id, choice, path.score.token_id, path.finish, path.score)
                for path in reversed(paths)
            ]
        return tokens
