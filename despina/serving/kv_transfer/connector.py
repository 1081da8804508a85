"""The decode side: takes a long prompt's KV and state from a prefill peer."""

import logging
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from despina.engine.request import Request
from despina.kv_cache.connector import Connector, Load
from despina.kv_cache.sequence import CachedSequence
from despina.kv_cache.spec import FullAttention, KvLayout, Place
from despina.protocol import calls
from despina.protocol.replies import Totals
from despina.runners.interface import PortableKv
from despina.serving.kv_transfer.peer import Peer
from despina.settings import DecoderSettings

logger = logging.getLogger(__name__)

_MAX_TRANSFERS = 32
# After a failure, prompts go elsewhere for a while instead of each waiting for the same fault.
_REST_SECONDS = 5.0


@dataclass(eq=False, slots=True)
class _Route:
    address: str
    peer: Peer
    num_transfers: int = 0
    rests_until: float = 0.0


class PeerConnector(Connector):
    def __init__(
        self,
        kv: PortableKv,
        layout: KvLayout,
        triton_name: str,
        settings: DecoderSettings,
        totals: Totals,
    ) -> None:
        super().__init__(kv.pools)
        self._fingerprint = kv.fingerprint
        kv.fingerprint(None)  # Slow the first time, and it fails once the files have changed.
        self._kv = kv
        self._layout = layout
        self._settings = settings
        self._totals = totals
        self._threads = ThreadPoolExecutor(_MAX_TRANSFERS, thread_name_prefix="transfer")
        self._routes = [_Route(each, Peer(each, triton_name)) for each in settings.prefill_peers]
        self._transfers: dict[Load, _Route] = {}

    def reach(
        self, sequence: CachedSequence, limit: int, is_cached: Callable[[Place], object]
    ) -> int:
        request, layout = _request_of(sequence), self._layout
        num_pending = len(request.prompt_ids) - sequence.num_computed_tokens
        # A peer is sent no embeddings.
        if request.prompt_embeds or not request.allows_remote_prefill:
            return 0
        if not limit or num_pending < self._settings.prefill_min_tokens:
            return 0
        if len(self._transfers) >= _MAX_TRANSFERS or not self._awake_routes():
            self._totals.remote_prefill_fallbacks += 1
            return 0
        if all(isinstance(spec, FullAttention) for spec, _ in layout.groups):
            return min(limit, len(request.prompt_ids) // layout.block_size)
        # Only one position's window and state are sent, so it is the one that a next turn needs.
        return min(limit, layout.resume_point(len(request.prompt_ids)) // layout.block_size)

    def start(self, load: Load) -> None:
        route = min(self._awake_routes() or self._routes, key=attrgetter("num_transfers"))
        route.num_transfers += 1
        self._transfers[load] = route
        self._threads.submit(self._transfer, load, route)

    def finish(self, load: Load, num_tokens: int) -> None:
        self._transfers.pop(load).num_transfers -= 1
        if load.sequence.num_computed_tokens == load.num_blocks * self._layout.block_size:
            _request_of(load.sequence).stats.transfer_seconds = time.monotonic() - load.began_at
            self._totals.remote_prefills += 1
        elif _request_of(load.sequence).sequences:
            self._totals.remote_prefill_fallbacks += 1

    def close(self) -> None:
        for route in self._routes:
            route.peer.close()
        self._threads.shutdown(cancel_futures=True)

    def _awake_routes(self) -> list[_Route]:
        return [route for route in self._routes if route.rests_until <= time.monotonic()]

    def _transfer(self, load: Load, route: _Route) -> None:
        """On a transfer thread."""
        request = _request_of(load.sequence)
        prefill = calls.Prefill(
            lease=uuid.uuid4().hex,
            fingerprint=self._fingerprint(request.adapter),
            token_ids=request.prompt_ids[: load.num_blocks * self._layout.block_size],
            adapter=request.adapter,
            cache_salt=request.cache_salt,
            priority=request.priority,
            seconds=self._settings.prefill_timeout,
        )
        with route.peer.lease(prefill.lease, prefill.seconds) as ask:
            try:
                ask(prefill)
                for places in self._pieces(load):
                    (group, first), count = places[0], len(places)
                    call = calls.ReadBlocks(
                        lease=prefill.lease, group=group, first_block=first, num_blocks=count
                    )
                    piece = ask(call).reshape(count, self.pools[group].shape[1])
                    for place, data in zip(places, piece, strict=True):
                        load.deliver(place, data)
            except Exception as error:
                route.rests_until = time.monotonic() + _REST_SECONDS
                logger.warning("Prefill on %s failed, so it runs here: %s", route.address, error)
            load.close()

    def _pieces(self, load: Load) -> Iterator[list[Place]]:
        """Runs of neighbouring blocks, for as long as they are wanted."""
        runs = groupby(enumerate(load.wanted), lambda at: (at[1].group, at[1].number - at[0]))
        for (group, _), run in runs:
            places, size = [place for _, place in run], self._kv.blocks_per_piece(group)
            for first in range(0, len(places), size):
                if not load.is_abandoned:
                    yield places[first : first + size]


def _request_of(sequence: CachedSequence) -> Request:
    assert isinstance(sequence.request, Request)
    return sequence.request
