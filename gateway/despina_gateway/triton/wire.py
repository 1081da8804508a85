"""Calls into Triton's protobuf messages, and events out of them.

The messages are built directly: tritonclient's wrappers would pass every step's events through a
NumPy object array.
"""

import asyncio
import struct
from collections.abc import AsyncIterator
from typing import Any

from pydantic_core import PydanticSerializationError
from tritonclient.grpc import service_pb2

from despina.errors import ErrorCode, RequestError, invalid
from despina.protocol import tensors
from despina.protocol.calls import Call, encode_call

InferRequest = Any
StreamResponse = Any

TRY_AGAIN = " Try again shortly."

# Each element of a BYTES tensor starts with its length.
_LENGTH = struct.Struct("<I")
#: How Triton begins its refusal when no version of the model is ready.
_UNKNOWN_MODEL = "Request for unknown model"


class NotLoaded(RequestError):
    """Triton has no ready version of the model. The call has not reached it."""

    def __init__(self, refusal: str) -> None:
        message = f"The model is not loaded ({refusal.rstrip('.')}).{TRY_AGAIN}"
        super().__init__(ErrorCode.UNAVAILABLE, message)


class Moved(RequestError):
    """The model's name no longer leads to this stream's decoder. The call has not begun."""

    def __init__(self) -> None:
        super().__init__(
            ErrorCode.UNAVAILABLE,
            "The gateway's calls keep reaching different decoders. If Triton's address leads to "
            "several replicas, use Despina's proxy and --behind-proxy.",
        )


def pack(triton_name: str, call: Call, request_id: str = "") -> InferRequest:
    try:
        payload = encode_call(call)
    except PydanticSerializationError as error:
        raise invalid("The request holds broken Unicode, or is nested too deeply.") from error
    return pack_bytes(triton_name, payload, request_id)


def pack_bytes(triton_name: str, payload: bytes, request_id: str = "") -> InferRequest:
    return service_pb2.ModelInferRequest(
        model_name=triton_name,
        id=request_id,
        inputs=[{"name": tensors.CALL, "datatype": "BYTES", "shape": [1]}],
        outputs=[{"name": tensors.EVENTS}],
        raw_input_contents=[_LENGTH.pack(len(payload)) + payload],
    )


async def requests_from(outbox: asyncio.Queue[InferRequest | None]) -> AsyncIterator[InferRequest]:
    """The sending half of a stream, which None ends."""
    while (request := await outbox.get()) is not None:
        yield request


def unpack(response: StreamResponse) -> bytes:
    """The response's events, as JSON."""
    if response.error_message.startswith(_UNKNOWN_MODEL):
        raise NotLoaded(response.error_message)
    if response.error_message:
        raise unavailable(f"Triton refused the call: {response.error_message}")
    outputs = response.infer_response.raw_output_contents
    return bytes(outputs[0][_LENGTH.size :]) if outputs else b"[]"


def unavailable(cause: str) -> RequestError:
    return RequestError(ErrorCode.UNAVAILABLE, f"{cause.rstrip('.')}.{TRY_AGAIN}")


def unreachable() -> RequestError:
    return unavailable("The gateway has no connection to Triton")
