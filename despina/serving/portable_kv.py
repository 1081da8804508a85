"""A pool whose blocks mean the same to another decoder with the same fingerprint."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from despina.kv_cache.connector import Bytes
from despina.runners.interface import Runner
from despina.runners.paged.fingerprint import Fingerprint
from despina.runners.paged.runner import PagedRunner

_PIECE_BYTES = 4 * 2**20


@dataclass(frozen=True, slots=True)
class PortableKv:
    #: For each group, a row of bytes for each block.
    pools: list[Bytes]
    #: Made when a peer first needs it, since it samples every stored tensor.
    fingerprint: Callable[[], Fingerprint]
    #: Reads every weight, so it also tells apart models that differ in one expert or one token.
    full_digest: Callable[[], bytes]

    def blocks_per_piece(self, group: int) -> int:
        return max(1, _PIECE_BYTES // int(self.pools[group].shape[1]))


def open_portable_kv(runner: Runner) -> PortableKv | None:
    if not isinstance(runner, PagedRunner):
        return None
    return PortableKv(runner.kv.pools, cache(runner.fingerprint), runner.digest)
