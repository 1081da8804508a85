"""A pool whose blocks mean the same on another decoder with the same fingerprint."""

import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from despina.protocol.step import Runner, Span, StepPlan
from despina.runners.paged.runner import PagedRunner

_PIECE_BYTES = 4 * 2**20
_NUM_PROBE_TOKENS = 2


@dataclass(frozen=True, slots=True)
class PortableKv:
    #: One row of bytes for each block.
    blocks: NDArray[np.uint8]
    #: By adapter, with None for the base model.
    fingerprints: dict[str | None, str]

    @property
    def blocks_per_piece(self) -> int:
        return max(1, _PIECE_BYTES // int(self.blocks.shape[1]))


def open_portable_kv(runner: Runner, model_id: str, vocab_size: int) -> PortableKv | None:
    """It writes to the pool's first block, so it must run before any request does.

    A fingerprint is the hash of the KV of a few fixed tokens. That covers the weights, the KV
    dtype, the layout and this CPU's arithmetic, with no list of things that have to match.
    """
    if not isinstance(runner, PagedRunner):
        return None
    token_ids = np.random.default_rng(0).integers(vocab_size, size=_NUM_PROBE_TOKENS).tolist()
    fingerprints = {}
    for adapter in (None, *runner.info.adapters):
        runner.pool[0] = 0
        runner.run(StepPlan([Span(token_ids, 0, [0], num_outputs=0, adapter=adapter)]))
        digest = hashlib.sha256(model_id.encode() + runner.pool[0].tobytes())
        fingerprints[adapter] = digest.hexdigest()
    return PortableKv(runner.pool, fingerprints)
