"""The way back to the caller of one Triton request."""

import fcntl
import logging
import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from despina.backend.triton_api import Tensors, failure, success
from despina.errors import ErrorCode, RequestError
from despina.protocol import tensors
from despina.protocol.events import Event, encode_events

logger = logging.getLogger(__name__)

_FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
_UNSENT = RequestError(
    ErrorCode.UNAVAILABLE, "Triton could not take the reply. Its /dev/shm may be full."
)

_SHARED_MEMORY = "/dev/shm"
#: Triton's pool of shared memory starts with room for this.
_SMALL_BYTES = 2**19
#: The pool grows by whole megabytes, and a response has its bookkeeping.
_SLACK_BYTES = 2**21
_TURN_SECONDS = 1.0


def _size_of(outputs: Tensors) -> int:
    return sum(
        sum(map(len, array.flat)) if array.dtype == object else array.nbytes
        for array in outputs.values()
    )


@contextmanager
def _sure_of_room(num_bytes: int) -> Iterator[bool]:
    """Large responses take turns, over all models, so that no two count on the same free bytes."""
    if num_bytes <= _SMALL_BYTES:
        yield True
        return
    folder = os.open(_SHARED_MEMORY, os.O_RDONLY)
    try:
        has_turn = _take_turn(folder)
        yield has_turn and num_bytes + _SLACK_BYTES <= shutil.disk_usage(_SHARED_MEMORY).free
    finally:
        os.close(folder)


def _take_turn(folder: int) -> bool:
    """The wait is bounded, since the holder may be a process that was paused."""
    deadline = time.monotonic() + _TURN_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(0.002)
    return False


class Responder:
    """Safe from any thread. After the final response it does nothing, as Triton demands."""

    def __init__(self, request: Any) -> None:
        self._sender = request.get_response_sender()
        self._lock = threading.Lock()
        self.last_sent_at = time.monotonic()

    @property
    def is_finished(self) -> bool:
        return self._sender is None

    def is_cancelled(self) -> bool:
        with self._lock:
            return self._sender is not None and bool(self._sender.is_cancelled())

    def send(self, outputs: Tensors, *, final: bool) -> None:
        with _sure_of_room(_size_of(outputs)) as is_sure:
            # It may still fit in what the pool has. But Triton takes nothing after a final
            # response, not even the news that it failed, so the final flag must then follow it.
            self._send(success(outputs), final and is_sure)
        if final and not is_sure:
            self._send(None, final=True)

    def send_events(self, events: list[Event], *, final: bool) -> None:
        self.send({tensors.EVENTS: np.array([encode_events(events)], object)}, final=final)

    def send_kv(self, outcome: NDArray[np.uint8] | RequestError) -> None:
        if isinstance(outcome, RequestError):
            self.send_error(outcome)
        else:
            self.send({tensors.KV: outcome}, final=True)

    def send_error(self, error: RequestError) -> None:
        self._send(failure(error), final=True)

    def _send(self, response: Any, final: bool) -> None:
        """Never raises, so that one caller's trouble cannot stop the engine's thread."""
        with self._lock:
            if (sender := self._sender) is None:
                return
            if final:
                self._sender = None
            try:
                sender.send(response, _FINAL if final else 0)
            except Exception:
                logger.exception("A caller could not be answered")
                self._sender = None
                with suppress(Exception):
                    sender.send(failure(_UNSENT), _FINAL)
            self.last_sent_at = time.monotonic()
