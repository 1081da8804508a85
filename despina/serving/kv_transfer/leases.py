"""The prefill side: computes prompts for other decoders, and lends them the blocks.

All of it runs on the engine's thread.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from despina.engine.events import TokenChosen
from despina.engine.request import Branches, Request, Row, Sequence
from despina.errors import (
    ErrorCode,
    RequestError,
    as_request_error,
    check_token_ids,
    invalid,
)
from despina.kv_cache.spec import Place
from despina.protocol.calls import Finish, LeaseCall, Prefill, ReadBlocks
from despina.runners.interface import PortableKv
from despina.serving.loop import EngineLoop
from despina.serving.model import Model

Answer = Callable[[NDArray[np.uint8] | RequestError], None]

_NO_BLOCKS = np.empty((0, 0), np.uint8)


class _Hold:
    """A search that chooses nothing, so its sequence keeps its blocks until others need them."""

    def advance(self, sequence: Sequence, row: Row, branches: Branches) -> list[TokenChosen]:
        return []


@dataclass(slots=True)
class _Lease:
    request: Request
    kv: PortableKv
    awaited: tuple[ReadBlocks, Answer] | None = None


class Leases:
    def __init__(self, model: Model, loop: EngineLoop) -> None:
        self._model = model
        self._loop = loop
        self._leases: dict[str, _Lease] = {}
        loop.after_step = self._answer_loads

    def __len__(self) -> int:
        return len(self._leases)

    def serve(self, call: LeaseCall, answer: Answer) -> None:
        try:
            match call:
                case Prefill():
                    self._open(call)
                    answer(_NO_BLOCKS)
                case ReadBlocks():
                    self._await(call, answer)
                case Finish():
                    self._end(call.lease)
                    answer(_NO_BLOCKS)
        except Exception as error:
            answer(as_request_error(error))

    def end_all(self) -> None:
        for name in list(self._leases):
            self._end(name)

    def _open(self, call: Prefill) -> None:
        kv, description = self._model.portable_kv, self._model.description
        is_known = call.adapter in (None, *description.adapters)
        if not (kv and is_known and kv.fingerprint(call.adapter) == call.fingerprint):
            raise RequestError(
                ErrorCode.CONFLICT,
                "The prefill peer's KV differs from ours. Both sides need the same release, model, "
                "adapters, quantization, --hf-overrides, --kv-cache-dtype, --block-size and kind "
                "of CPU.",
            )
        if self._loop.refusal:
            raise RequestError(ErrorCode.UNAVAILABLE, "The prefill peer is asleep.")
        if call.lease in self._leases:
            raise invalid("A lease of this name is already open.")
        if len(self._leases) >= description.max_queue_depth:
            raise RequestError(ErrorCode.QUEUE_FULL, "The prefill peer's queue is full.")
        if len(call.token_ids) >= description.max_model_len:
            raise invalid("The prompt is longer than the prefill peer's --max-model-len.")
        check_token_ids(call.token_ids, "token_ids", description.vocab_size)
        by_priority = self._model.settings.scheduling_policy == "priority"
        request = Request(
            f"lease {call.lease}",
            call.token_ids,
            max_tokens=1,
            search=_Hold(),
            adapter=call.adapter,
            cache_salt=call.cache_salt,
            priority=call.priority if by_priority else 0,
            allows_remote_prefill=False,
        )
        self._model.engine.submit(request)
        self._leases[call.lease] = _Lease(request, kv)
        due = time.monotonic() + call.seconds
        self._loop.set_alarm(request.id, due, lambda: self._end(call.lease))

    def _await(self, call: ReadBlocks, answer: Answer) -> None:
        if (lease := self._leases.get(call.lease)) is None:
            raise _lost_error()
        if call.group >= len(lease.kv.pools):
            raise invalid("This model has no such group of layers.")
        if lease.awaited is not None or call.num_blocks > lease.kv.blocks_per_piece(call.group):
            raise invalid("Load one piece at a time.")
        lease.awaited = (call, answer)
        self._answer_loads()

    def _answer_loads(self) -> None:
        for lease in self._leases.values():
            if lease.awaited is not None:
                call, answer = lease.awaited
                if (outcome := self._piece(lease, call)) is not None:
                    lease.awaited = None
                    answer(outcome)

    def _piece(self, lease: _Lease, call: ReadBlocks) -> NDArray[np.uint8] | RequestError | None:
        """None while the blocks are still to come."""
        numbers = range(call.first_block, call.first_block + call.num_blocks)
        places = [Place(call.group, number) for number in numbers]
        for sequence in lease.request.sequences:
            blocks = [self._model.engine.kv_cache.block_of(sequence, place) for place in places]
            if all(blocks):
                return lease.kv.pools[call.group][[block.id for block in blocks if block]]
            if sequence.next_output < len(sequence.token_ids):
                return None
        return _lost_error()

    def _end(self, name: str) -> None:
        if (lease := self._leases.pop(name, None)) is None:
            return
        self._loop.clear_alarm(lease.request.id)
        self._model.engine.cancel(lease.request)
        if lease.awaited is not None:
            lease.awaited[1](_lost_error())


def _lost_error() -> RequestError:
    return RequestError(ErrorCode.UNAVAILABLE, "The prefill peer no longer holds these blocks.")
