"""The usual search: each choice draws its own tokens."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from despina.engine.events import TokenChosen
from despina.engine.loops import LoopWatch
from despina.engine.processors import LogitsProcessor
from despina.engine.request import Branches, Row, Sequence
from despina.engine.sampler import Candidates, Sampler
from despina.engine.scores import Score, score_tokens
from despina.protocol.step import Floats
from despina.settings import LogprobsMode

#: Takes something to return from the raw row or the final candidates. It must make a copy.
Collector = Callable[[Row, Candidates], Floats]
#: Starts on another thread what a processor will need for the draw after these tokens.
LookAhead = Callable[[list[int]], Future[Any]]


@dataclass(frozen=True, slots=True)
class Draws:
    sampler: Sampler = field(default_factory=Sampler)
    #: One list for each choice, since a processor may follow that choice's tokens.
    processors: list[list[LogitsProcessor]] = field(default_factory=lambda: [[]])
    #: If set, tokens are scored, with this many alternatives each.
    num_alternatives: int | None = None
    collectors: Mapping[str, Collector] = field(default_factory=dict)
    logprobs_mode: LogprobsMode = "raw_logprobs"
    #: These follow no choice. They come before each choice's own.
    shared_processors: list[LogitsProcessor] = field(default_factory=list)
    #: One for each choice, or none.
    look_aheads: list[LookAhead] = field(default_factory=list)
    #: Likewise.
    loop_watches: list[LoopWatch] = field(default_factory=list)

    def advance(self, sequence: Sequence, row: Row, branches: Branches) -> list[TokenChosen]:
        choices = [sequence]
        # The prompt is computed once. The other choices fork from its end and share its last row.
        if not sequence.output_ids:
            for choice in range(1, len(self.processors)):
                choices.append(branches.fork(sequence))
                choices[-1].choice = choice
        shared = _processed(row.logits, self.shared_processors, sequence)
        return [self._extend(each, row, shared, branches) for each in choices]

    def _extend(
        self, sequence: Sequence, row: Row, shared: Floats, branches: Branches
    ) -> TokenChosen:
        logits = _processed(shared, self.processors[sequence.choice], sequence)
        candidates = self.sampler.candidates(logits, sequence.output_ids)
        token_id = self.sampler.draw(candidates, sequence.choice, len(sequence.token_ids))

        sequence.append(token_id)
        finish = sequence.request.finish_after(token_id, len(sequence.output_ids))
        if self.loop_watches and self.loop_watches[sequence.choice].sees_loop(sequence.output_ids):
            finish = finish or "length"  # The model has not ended it, and the caller should know.
        if finish:
            branches.retire(sequence)
        elif self.look_aheads:
            sequence.awaited = self.look_aheads[sequence.choice](sequence.output_ids)
        score = self._score(token_id, row.logits, logits, candidates)
        collected = {name: collect(row, candidates) for name, collect in self.collectors.items()}
        return TokenChosen(
            sequence.request.id, sequence.choice, token_id, finish, score, collected, row.routes
        )

    def _score(
        self, token_id: int, raw: Floats, shaped: Floats, candidates: Candidates
    ) -> Score | None:
        if self.num_alternatives is None:
            return None
        stage, unit = self.logprobs_mode.split("_")
        logits = raw if stage == "raw" else self.sampler.processed(shaped, candidates)
        return score_tokens(logits, [token_id], self.num_alternatives, unit == "logprobs")[0]


def _processed(logits: Floats, processors: list[LogitsProcessor], sequence: Sequence) -> Floats:
    logits = logits.copy() if processors else logits
    for process in processors:
        process(logits, sequence.output_ids)
    return logits
