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

from despina.backend.triton_api import Tensors, failure, success
from despina.errors import ErrorCode, RequestError
from despina.protocol import tensors
from despina.protocol.events import Event, encode_events

logger = logging.getLogger(__name__)

_FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
_UNSENT = RequestError(
    ErrorCode.UNAVAILABLE, "Triton could not take the reply. Its /dev/shm may be full."
)

_largest_response_bytes = 2**19


def _has_room(num_bytes: int) -> bool:
    """Triton's pool of shared memory grows to fit a response, and never shrinks."""
    global _largest_response_bytes
    if num_bytes > _largest_response_bytes:
        if num_bytes > shutil.disk_usage("/dev/shm").free:
            return False
        _largest_response_bytes = num_bytes
    return True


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
        # Triton takes nothing after a final response, not even the news that it failed.
        if final and not _has_room(sum(array.nbytes for array in outputs.values())):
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
