"""Finds out what a graph can do by trying it, since its inputs do not say.

A GroupQueryAttention graph has the same inputs as any other, for instance, but gives wrong
answers when it is padded on the left.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from despina.protocol.step import Span
from despina.runners.stock.driver import Driver, Padding
from despina.runners.stock.past import trial_pool
from despina.runners.stock.signature import Array, RunnableGraph, Signature

_BLOCK_SIZE = 16
_SHORT, _LONG = 2, 12
#: Far below the effect of a wrong mask. A graph that is noisier than this only loses speed.
_TOLERANCE = 0.05


@dataclass(frozen=True)
class GraphAbilities:
    #: Logits come for every new token, not just the last.
    scores_every_token: bool
    #: Several new tokens may follow a past.
    extends_past: bool = False
    #: How pasts of different lengths share a batch, if they can.
    padding: Padding | None = None
    #: Pasts of the same length can share a batch.
    batches: bool = False


def agree(found: Array, expected: Array, tolerance: float = _TOLERANCE) -> bool:
    """Whether each row's error is small beside the spread of that row."""
    if found.shape != expected.shape:
        return False
    error = np.sqrt(np.square(found - expected).mean(-1))
    return bool((error <= tolerance * expected.std(-1)).all())


def trial_token_ids(num_logits: int, count: int) -> Array:
    """Low ones, since the logits may be wider than the embedding."""
    return np.random.default_rng(0).integers(min(num_logits, 256), size=count)


def discover(graph: RunnableGraph, signature: Signature) -> GraphAbilities:
    """Takes some twenty short runs. Raises if the graph cannot be run at all."""
    trial = _Trial(graph, signature)
    takes_several = signature.inputs["input_ids"].shape[-1] != 1
    scores_every_token = takes_several and trial.scores_every_token()
    if not signature.past:
        return GraphAbilities(scores_every_token)
    trial.fill_pasts(at_once=takes_several)
    padding = next((side for side in _paddings(signature) if trial.pads(side)), None)
    found = GraphAbilities(
        scores_every_token,
        extends_past=takes_several and trial.extends_past(),
        padding=padding,
        batches=padding is not None or (signature.max_batch_size != 1 and trial.batches()),
    )
    # Had a remote model gone away meanwhile, its errors would have passed for inabilities.
    trial.run(trial.span(0, 0, 1))
    return found


def _paddings(signature: Signature) -> list[Padding]:
    if "attention_mask" not in signature.inputs or signature.max_batch_size == 1:
        return []
    # A graph without position_ids would count padding on the left as positions.
    return list(Padding) if "position_ids" in signature.inputs else [Padding.RIGHT]


class _Trial:
    """Two made-up sequences, each in one block of a scratch pool."""

    def __init__(self, graph: RunnableGraph, signature: Signature) -> None:
        self._signature = signature
        self._driver = Driver(graph, signature, trial_pool(signature.past, 2, _BLOCK_SIZE))
        self._token_ids = trial_token_ids(signature.num_logits, 2 * _BLOCK_SIZE).reshape(2, -1)

    def span(self, sequence: int, start: int, end: int, num_outputs: int = 1) -> Span:
        return Span(self._token_ids[sequence, start:end].tolist(), start, [[sequence]], num_outputs)

    def run(self, *spans: Span, padding: Padding = Padding.LEFT) -> Array:
        return np.concatenate([rows[0] for rows in self._driver.run(spans, padding)])

    def fill_pasts(self, *, at_once: bool) -> None:
        stride = _LONG if at_once else 1
        for sequence in range(2):
            for start in range(0, _LONG, stride):
                self.run(self.span(sequence, start, start + stride))

    def scores_every_token(self) -> bool:
        return len(self.run(self.span(0, 0, _SHORT, num_outputs=_SHORT))) == _SHORT

    def pads(self, padding: Padding) -> bool:
        return self._batch_agrees([_SHORT, _LONG], padding)

    def batches(self) -> bool:
        return self._batch_agrees([_LONG, _LONG], Padding.LEFT)

    def extends_past(self) -> bool:
        # Any other graph reads its prompt by the same nodes. A merged one's second branch may
        # have been traced with one token, and so have no causal mask.
        if not self._signature.is_merged:
            return True
        expected = self.run(self.span(0, 0, _LONG, _LONG - _SHORT))
        return _gives(lambda: self.run(self.span(0, _SHORT, _LONG, _LONG - _SHORT)), expected)

    def _batch_agrees(self, lengths: list[int], padding: Padding) -> bool:
        # The second step shows whether the first one's KV was read back from the right place.
        steps = [
            [self.span(row, length + step, length + step + 1) for row, length in enumerate(lengths)]
            for step in range(2)
        ]
        expected = np.concatenate([self.run(span) for spans in steps for span in spans])

        def together() -> Array:
            return np.concatenate([self.run(*spans, padding=padding) for spans in steps])

        return _gives(together, expected)


def _gives(attempt: Callable[[], Array], expected: Array) -> bool:
    try:
        return agree(attempt(), expected)
    except Exception:  # ONNX Runtime's errors have no base class of their own.
        return False
