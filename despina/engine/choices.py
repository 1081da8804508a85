"""The probability of each of a few given replies.

Their tokens form a tree. Wherever it branches, the model's probabilities are renormalised over the
branches, and a reply's probability is the product along its path.
"""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from despina.engine.events import TokenChosen
from despina.engine.request import Branches, Row, Search, Sequence
from despina.engine.scores import broken_logits_error

TokenPath = tuple[int, ...]


class ChoiceScoring:
    """Leaves the reply to `search`, and scores each branching point in a fork of the prompt."""

    def __init__(
        self,
        search: Search,
        num_replies: int,
        paths: Mapping[str, list[int]],
        end_ids: frozenset[int],
    ) -> None:
        self._search = search
        self._num_replies = num_replies
        self._end_ids = sorted(end_ids)
        #: For each point of the tree, the choices by their next token. None is the reply's end.
        self._branches: defaultdict[TokenPath, dict[int | None, list[str]]] = defaultdict(dict)
        for choice, path in paths.items():
            for depth, token_id in enumerate([*path, None]):
                self._branches[tuple(path[:depth])].setdefault(token_id, []).append(choice)
        self._terms: dict[str, list[float]] = {choice: [] for choice in paths}
        self._forks: dict[Sequence, TokenPath] = {}

    @property
    def probabilities(self) -> dict[str, float]:
        # An exact sum does not depend on the order in which the forks were scheduled.
        return {choice: math.exp(math.fsum(terms)) for choice, terms in self._terms.items()}

    def advance(self, sequence: Sequence, row: Row, branches: Branches) -> list[TokenChosen]:
        if sequence in self._forks:
            self._score(self._forks.pop(sequence), row)
            branches.retire(sequence)
            return []
        if not sequence.output_ids:
            self._score((), row)
            for path, ways in self._branches.items():
                if path and len(ways) > 1:
                    self._forks[self._fork(sequence, path, branches)] = path
        return self._search.advance(sequence, row, branches)

    def _fork(self, prompt: Sequence, path: TokenPath, branches: Branches) -> Sequence:
        fork = branches.fork(prompt)
        fork.choice = self._num_replies  # So that no reply's stop string ends it.
        fork.token_ids += path
        fork.next_output = len(fork.token_ids) - 1
        return fork

    def _score(self, path: TokenPath, row: Row) -> None:
        ways = self._branches[path]
        groups = (self._end_ids if token_id is None else [token_id] for token_id in ways)
        logits = np.array([np.logaddexp.reduce(row.logits[ids], dtype=float) for ids in groups])
        if not np.isfinite(logits).all():
            raise broken_logits_error()
        logprobs = logits - np.logaddexp.reduce(logits)
        for choices, logprob in zip(ways.values(), logprobs.tolist(), strict=True):
            for choice in choices:
                self._terms[choice].append(logprob)
