"""The decode side: takes a long prompt's KV from a prefill peer.

Transfer threads only talk to peers. The pool and the sequences are touched on the engine's thread
alone, so a request may be cancelled or preempted at any moment of its transfer.
"""

import logging
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from despina.engine.request import Sequence
from despina.protocol.calls import Load, Prefill
from despina.protocol.tensors import triton_name
from despina.serving.kv_transfer.portable_kv import PortableKv
from despina.serving.loop import EngineLoop
from despina.serving.model import Model
from despina.serving.output_processor import Generation

if TYPE_CHECKING:
    from despina.serving.kv_transfer.peer import Peer

logger = logging.getLogger(__name__)

_MAX_TRANSFERS = 32
# After a failure, prompts go elsewhere for a while instead of each waiting for the same fault.
_REST_SECONDS = 5.0


@dataclass(eq=False, slots=True)
class _Route:
    address: str
    peer: "Peer"
    num_transfers: int = 0
    rests_until: float = 0.0


@dataclass(slots=True)
class _Transfer:
    sequence: Sequence
    route: _Route
    kv: PortableKv
    blocks: range
    began_at: float = field(default_factory=time.monotonic)


class Transfers:
    def __init__(self, model: Model, loop: EngineLoop) -> None:
        self._model = model
        self._loop = loop
        self._block_size = model.runner_info.block_size
        self._threads = ThreadPoolExecutor(_MAX_TRANSFERS, thread_name_prefix="transfer")
        self._routes = [self._route_to(address) for address in model.settings.prefill_peers]

    def consider(self, generation: Generation) -> None:
        """Pauses a request that has just been submitted, if a peer should compute its prompt."""
        request, kv = generation.request, self._model.portable_kv
        if not (self._routes and kv and generation.job.request.options.can_use_pd_separation):
            return
        # A peer sends no logits, and is sent no embeddings.
        if (
            not request.sequences
            or request.prompt_alternatives is not None
            or request.prompt_embeds
        ):
            return
        [sequence] = request.sequences
        if not self._is_long(sequence):
            return
        if not self._model.engine.scheduler.admit(sequence):
            self._model.engine.totals.remote_prefill_fallbacks += 1
            return
        size = self._block_size
        blocks = range(sequence.num_computed_tokens // size, sequence.next_output // size)
        if not (blocks and self._is_long(sequence)):
            return
        if (route := self._choose_route()) is None:
            self._model.engine.totals.remote_prefill_fallbacks += 1
            return
        sequence.is_paused = True
        route.num_transfers += 1
        self._threads.submit(self._run, _Transfer(sequence, route, kv, blocks))

    def close(self) -> None:
        for route in self._routes:
            route.peer.close()
        self._threads.shutdown(cancel_futures=True)

    def _route_to(self, address: str) -> _Route:
        # Importing gRPC costs time and memory that a decoder without peers need not spend.
        from despina.serving.kv_transfer.peer import Peer

        return _Route(address, Peer(address, triton_name(self._model.description.model_id)))

    def _is_long(self, sequence: Sequence) -> bool:
        return sequence.num_pending_tokens >= self._model.settings.prefill_min_tokens

    def _choose_route(self) -> _Route | None:
        if sum(route.num_transfers for route in self._routes) >= _MAX_TRANSFERS:
            return None
        awake = [route for route in self._routes if route.rests_until <= time.monotonic()]
        return min(awake, key=lambda route: route.num_transfers, default=None)

    def _run(self, transfer: _Transfer) -> None:
        """On a transfer thread."""
        request, blocks = transfer.sequence.request, transfer.blocks
        prefill = Prefill(
            lease=uuid.uuid4().hex,
            fingerprint=transfer.kv.fingerprints[request.adapter],
            token_ids=request.prompt_ids[: blocks.stop * self._block_size],
            adapter=request.adapter,
            cache_salt=request.cache_salt,
            priority=request.priority,
            seconds=self._model.settings.prefill_timeout,
        )
        with transfer.route.peer.lease(prefill.lease, prefill.seconds) as ask:
            failure = None
            try:
                ask(prefill)
                for first in blocks[:: transfer.kv.blocks_per_piece]:
                    # It has lost its blocks if it was cancelled or preempted.
                    if not transfer.sequence.block_table:
                        break
                    count = min(transfer.kv.blocks_per_piece, blocks.stop - first)
                    piece = ask(Load(lease=prefill.lease, first_block=first, num_blocks=count))
                    piece = piece.reshape(count, transfer.kv.blocks.shape[1])
                    self._loop.post(partial(self._fill, transfer, first, piece))
            except Exception as error:
                failure = error
            self._loop.post(partial(self._resume, transfer, failure))

    def _fill(self, transfer: _Transfer, first: int, piece: NDArray[np.uint8]) -> None:
        sequence = transfer.sequence
        if sequence.block_table:
            transfer.kv.blocks[sequence.block_table[first : first + len(piece)]] = piece
            sequence.num_computed_tokens += len(piece) * self._block_size
            self._model.engine.blocks.publish(sequence)

    def _resume(self, transfer: _Transfer, failure: Exception | None) -> None:
        sequence, route, totals = transfer.sequence, transfer.route, self._model.engine.totals
        sequence.is_paused = False
        route.num_transfers -= 1
        if failure is not None:
            route.rests_until = time.monotonic() + _REST_SECONDS
            logger.warning("Prefill on %s failed, so it runs here: %s", route.address, failure)
        if sequence.num_computed_tokens == transfer.blocks.stop * self._block_size:
            sequence.request.stats.transfer_seconds = time.monotonic() - transfer.began_at
            totals.remote_prefills += 1
        elif sequence.request.sequences:
            totals.remote_prefill_fallbacks += 1
