"""A drafter that asks the model's draft head. All that a head knows is in the sequence's blocks."""

from itertools import count

import numpy as np

from despina.engine.draft_model import likeliest
from despina.engine.request import Guess, Offer, Sequence
from despina.kv_cache.manager import KvCacheManager
from despina.protocol.step import DraftPlan, DraftRow
from despina.runners.interface import DraftingRunner

_NUM_LATEST = 32


class HeadDrafter:
    def __init__(self, runner: DraftingRunner, kv_cache: KvCacheManager, vocab_size: int) -> None:
        self._runner = runner
        self._kv_cache = kv_cache
        self._vocab_size = vocab_size

    def propose(self, sequences: list[Sequence], offer: Offer) -> None:
        token_ids = {each: each.token_ids[-1] for each in sequences}
        rows: dict[Sequence, DraftRow] = {}
        for depth in count():
            spans = {
                each: span
                for each in sequences
                if (span := self._kv_cache.look_ahead(each, token_ids[each], depth))
            }
            if not spans:
                return
            own_rows = np.stack([rows[each].hidden_state for each in spans]) if depth else None
            latest_ids = [each.token_ids[-_NUM_LATEST:] for each in spans]
            plan = DraftPlan(list(spans.values()), depth, own_rows, latest_ids)
            rows = dict(zip(spans, self._runner.draft(plan), strict=True))
            guesses = {each: self._guess(row) for each, row in rows.items()}
            token_ids = {each: guess.token_id for each, guess in guesses.items()}
            # A head may have logits for padding, which is no token.
            sequences = offer({s: g for s, g in guesses.items() if g.token_id < self._vocab_size})

    def _guess(self, row: DraftRow) -> Guess:
        best, confidence = likeliest(row.logits)
        return Guess(best if row.token_ids is None else int(row.token_ids[best]), confidence)
