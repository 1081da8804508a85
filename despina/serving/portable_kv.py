"""A pool whose blocks mean the same to another decoder with the same fingerprint."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from despina.kv_cache.connector import Bytes
from despina.runners.direct import DirectBatch
from despina.runners.interface import Runner
from despina.runners.paged.runner import PagedRunner

_PIECE_BYTES = 4 * 2**20
_NUM_PROBE_TOKENS = 2


@dataclass(frozen=True, slots=True)
class PortableKv:
    #: For each group, a row of bytes for each block.
    pools: list[Bytes]
    #: By adapter, with None for the base model.
    fingerprints: dict[str | None, str]
    #: Reads every weight, so it also tells apart models that differ in one expert or one token.
    full_digest: Callable[[], bytes]

    def blocks_per_piece(self, group: int) -> int:
        return max(1, _PIECE_BYTES // int(self.pools[group].shape[1]))


def open_portable_kv(runner: Runner, model_id: str, vocab_size: int) -> PortableKv | None:
    """It takes the whole KV pool, so it must run before any request does.

    A fingerprint is the hash of the KV and state of a few fixed tokens. That covers the weights,
    the KV dtype, the layout and this CPU's arithmetic, with no list of things that have to match.
    """
    if not isinstance(runner, PagedRunner):
        return None
    token_ids = np.random.default_rng(0).integers(vocab_size, size=_NUM_PROBE_TOKENS).tolist()
    # So few tokens never reach the end of a window.
    model = ascii((model_id, runner.kv.layout.groups)).encode()
    fingerprints = {}
    for adapter in (None, *runner.info.adapters):
        # On a cleared pool, they go to each group's first block.
        DirectBatch(runner).run([token_ids], num_outputs=0, adapter=adapter)
        blocks = b"".join(pool[0].tobytes() for pool in runner.kv.pools)
        fingerprints[adapter] = hashlib.sha256(model + blocks).hexdigest()
    probed = ascii(fingerprints).encode()
    return PortableKv(runner.kv.pools, fingerprints, lambda: runner.digest() + probed)
