"""One run of a stock graph: the past is gathered from the pool, and the new slice goes back."""

from collections.abc import Sequence
from enum import Enum, auto

import numpy as np

from despina.protocol.step import Span
from despina.runners.stock.past import PastPool
from despina.runners.stock.signature import Array, Role, RunnableGraph, Signature

#: A span's wanted rows of the logits, then of the hidden states if they were asked for.
Rows = list[Array]


class Padding(Enum):
    """How a graph takes pasts of different lengths in one batch.

    LEFT, for attention built from a mask      RIGHT, for GroupQueryAttention, which counts the mask
        . . p p n                                  p p n . .
        p p p p n                                  p p p p n
    """

    LEFT = auto()
    RIGHT = auto()


class Driver:
    def __init__(self, graph: RunnableGraph, signature: Signature, pool: PastPool) -> None:
        self._graph = graph
        self._signature = signature
        self._pool = pool

    def run(
        self, spans: Sequence[Span], padding: Padding = Padding.LEFT, *, hidden_states: bool = False
    ) -> list[Rows]:
        """Runs spans that have equally many tokens as one batch, and stores their KV."""
        signature = self._signature
        starts = np.array([span.start for span in spans])
        offsets = starts.max() - starts if padding is Padding.LEFT else np.zeros_like(starts)
        feeds = self._token_feeds(spans, starts, offsets) | self._pool.gather(spans, offsets)

        wanted = [signature.logits.name]
        if hidden_states and signature.hidden_states:
            wanted.append(signature.hidden_states.name)
        outputs = self._graph.run(feeds, wanted + [past.output for past in signature.past])

        self._pool.store(spans, offsets, outputs[len(wanted) :])
        return [
            [_last_rows(output[row], span.num_outputs) for output in outputs[: len(wanted)]]
            for row, span in enumerate(spans)
        ]

    def _token_feeds(
        self, spans: Sequence[Span], starts: Array, offsets: Array
    ) -> dict[str, Array]:
        token_ids = np.array([span.token_ids for span in spans])
        new = np.arange(token_ids.shape[1])
        columns = np.arange(starts.max() + len(new)) - offsets[:, None]
        values: dict[Role, Array] = {
            "input_ids": token_ids,
            "attention_mask": (columns >= 0) & (columns < starts[:, None] + len(new)),
            "position_ids": starts[:, None] + new,
            "cache_position": starts.max() + new,
            "use_cache_branch": np.array(starts.any()),
            # To Transformers, 0 means all of them.
            "num_logits_to_keep": np.array(max(1, *(span.num_outputs for span in spans))),
        }
        return {
            tensor.name: np.array(values[role], tensor.dtype, ndmin=len(tensor.shape))
            for role, tensor in self._signature.inputs.items()
        }


def _last_rows(output: Array, count: int) -> Array:
    """Copied, so that a long prompt's logits are freed. Some graphs drop the axis of tokens."""
    rows = output.reshape(-1, output.shape[-1])
    return rows[max(0, len(rows) - count) :].astype(np.float32)
