"""The way back to the caller of one Triton request."""

import threading
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from despina.contract import tensors
from despina.contract.errors import ErrorCode, RequestError
from despina.contract.events import Event, encode_events

# A gRPC stream drops these, but /generate turns them into an HTTP status.
_TRITON_CODES = {
    ErrorCode.QUEUE_FULL: "UNAVAILABLE",
    ErrorCode.UNAVAILABLE: "UNAVAILABLE",
    ErrorCode.TIMEOUT: "UNAVAILABLE",
    ErrorCode.CANCELLED: "CANCELLED",
    ErrorCode.INTERNAL: "INTERNAL",
}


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

    def send(self, outputs: Mapping[str, NDArray[Any]], *, final: bool) -> None:
        output_tensors = [pb_utils.Tensor(name, array) for name, array in outputs.items()]
        self._send(pb_utils.InferenceResponse(output_tensors), final)

    def send_events(self, events: list[Event], *, final: bool) -> None:
        self.send({tensors.EVENTS: np.array([encode_events(events)], object)}, final=final)

    def send_kv(self, outcome: NDArray[np.uint8] | RequestError) -> None:
        if isinstance(outcome, RequestError):
            self.send_error(outcome)
        else:
            self.send({tensors.KV: outcome}, final=True)

    def send_error(self, error: RequestError) -> None:
        triton_code = getattr(pb_utils.TritonError, _TRITON_CODES.get(error.code, "INVALID_ARG"))
        failure = pb_utils.TritonError(f"{error.code}: {error.message}", triton_code)
        self._send(pb_utils.InferenceResponse(error=failure), final=True)

    def _send(self, response: Any, final: bool) -> None:
        with self._lock:
            if (sender := self._sender) is None:
                return
            if final:
                self._sender = None
            sender.send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if final else 0)
            self.last_sent_at = time.monotonic()
