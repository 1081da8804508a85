"""The way back to the caller of one Triton request."""

import logging
import shutil
import threading
import time
from contextlib import suppress
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from despina.backend.triton_api import failure, success
from despina.errors import ErrorCode, RequestError
from despina.protocol import tensors
from despina.protocol.events import Event, encode_events
from despina.protocol.tensors import Tensors

logger = logging.getLogger(__name__)

_FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
_UNSENT = RequestError(
    ErrorCode.UNAVAILABLE, "Triton could not take the reply. Its /dev/shm may be full."
)

#: Triton's pool of shared memory starts with room for this.
_SMALL_BYTES = 2**19
#: For a response's bookkeeping, and for the small ones that other threads send meanwhile.
_SLACK_BYTES = 2**20
#: With this many times a response free in /dev/shm, other models' responses cannot use it all up.
_PLENTY = 16

_large_responses = threading.Lock()


def _size_of(outputs: Tensors) -> int:
    return sum(
        sum(map(len, array.flat)) if array.dtype == object else array.nbytes
        for array in outputs.values()
    )


def _reserve(num_bytes: int) -> bool:
    """Whether the pool, which never shrinks, now has that much free in one piece.

    Only Triton knows, and the one way to ask it is to have it store a tensor. So this makes a call
    that no model answers.
    """
    if _PLENTY * num_bytes < shutil.disk_usage("/dev/shm").free:
        return True
    filler = pb_utils.Tensor("filler", np.zeros(num_bytes + _SLACK_BYTES, np.uint8))
    try:
        call = pb_utils.InferenceRequest(model_name=".", inputs=[filler], requested_output_names=[])
        reason = call.exec().error().message()
    except pb_utils.TritonModelException as error:
        reason = str(error)
    return "shared memory" not in reason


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
        if (num_bytes := _size_of(outputs)) <= _SMALL_BYTES:
            self._send(success(outputs), final)
            return
        # Triton takes nothing after a final response, not even the news that it failed.
        with _large_responses:
            if final and not _reserve(num_bytes):
                self.send_error(_UNSENT)
            else:
                self._send(success(outputs), final)

    def send_events(self, events: list[Event], *, final: bool) -> None:
        self.send({tensors.EVENTS: np.array([encode_events(events)], object)}, final=final)

    def send_kv(self, outcome: NDArray[np.uint8] | RequestError) -> None:
        if isinstance(outcome, RequestError):
            self.send_error(outcome)
        else:
            self.send({tensors.KV: outcome}, final=True)

    def send_error(self, error: Exception) -> None:
        self._send(failure(error), final=True)

    def finish(self) -> None:
        """Ends the request with no response."""
        self._send(None, final=True)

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
