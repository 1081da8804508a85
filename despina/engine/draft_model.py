"""A drafter that asks a smaller model."""

from despina.engine.draws import Draws
from despina.engine.engine import Engine
from despina.engine.events import TokenChosen
from despina.engine.request import Request, Sequence

_REQUEST_ID = "draft"


class DraftModel:
    """Each proposal is a greedy request to a second engine, whose prefix cache makes it cheap."""

    def __init__(self, engine: Engine, max_model_len: int) -> None:
        self._engine = engine
        self._max_model_len = min(max_model_len, engine.blocks.max_tokens)

    def propose(self, sequence: Sequence, max_tokens: int) -> list[int]:
        if len(sequence.token_ids) + max_tokens > self._max_model_len:
            return []
        salt = sequence.request.cache_salt
        self._engine.submit(
            Request(_REQUEST_ID, sequence.token_ids, max_tokens, Draws(), cache_salt=salt)
        )
        # A long prompt is not waited for: what these steps compute stays cached for next time.
        events = [event for _ in range(max_tokens) for event in self._engine.step()]
        self._engine.cancel(_REQUEST_ID)
        return [event.token_id for event in events if isinstance(event, TokenChosen)]
