"""Requests and sequences as the cache sees them. The engine's own extend these."""

import hashlib
from array import array
from dataclasses import KW_ONLY, dataclass, field

import numpy as np
from numpy.typing import NDArray

from despina.protocol.step import Cuts, PromptEmbeds, embeds_within


@dataclass(eq=False, slots=True, kw_only=True)
class CachedRequest:
    prompt_embeds: list[PromptEmbeds] = field(default_factory=list)
    #: As in a `Span`.
    rope_positions: NDArray[np.int64] | None = None
    adapter: str | None = None
    cache_salt: str | None = None
    #: A session's latest blocks give way last.
    session_id: str | None = None
    #: The prompt's blocks are kept for good.
    is_pinned: bool = False
    #: Set if it runs in isolation. A block that passes a cut differs from one that does not.
    cuts: Cuts | None = None


@dataclass(eq=False, slots=True)
class CachedSequence:
    request: CachedRequest
    token_ids: list[int]
    #: The first position whose logits are still wanted. A cache hit must stop short of it.
    next_output: int = 0
    _: KW_ONLY
    num_computed_tokens: int = 0
    #: It has a table of blocks in each group.
    is_admitted: bool = False
    #: Set aside for blocks that it will need soon.
    reserved_bytes: int = 0
    #: A connector is bringing its blocks, so it must not run. It can still be preempted.
    is_loading: bool = False
    #: Where other prompts are likely to part from it. What it takes to go on from there is cached.
    resume_points: set[int] = field(default_factory=set)
    block_hashes: list[bytes] = field(default_factory=list)

    def block_hash(self, number: int, block_size: int) -> bytes:
        """It covers the block and all before it, so equal hashes mean equal prefixes."""
        request, hashes = self.request, self.block_hashes
        while len(hashes) <= number:
            start, end = len(hashes) * block_size, (len(hashes) + 1) * block_size
            before = hashes[-1] if hashes else _digest(b"", request.adapter, request.cache_salt)
            tokens = array("i", self.token_ids[start:end]).tobytes()
            embeds = embeds_within(request.prompt_embeds, start, end)
            cuts = (min(cut, end) for cut in request.cuts or ())
            hashes.append(_digest(before + tokens, *((e.start, e.digest) for e in embeds), *cuts))
        return hashes[number]


def _digest(data: bytes, *others: object) -> bytes:
    # A collision would show one user another's text, so the hash is a cryptographic one.
    return hashlib.sha256(data + ascii(others).encode()).digest()
