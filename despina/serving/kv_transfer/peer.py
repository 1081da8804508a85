"""A prefill peer, reached by Triton's gRPC."""

import contextlib
import os
import queue
from collections.abc import Callable, Iterator

import grpc
import numpy as np
from numpy.typing import NDArray
from tritonclient.grpc import service_pb2, service_pb2_grpc

from despina.errors import ErrorCode, RequestError
from despina.protocol import tensors
from despina.protocol.addresses import CHANNEL_OPTIONS
from despina.protocol.calls import Finish, LeaseCall, encode_call
from despina.protocol.keys import KEY_VARIABLE, as_metadata

Ask = Callable[[LeaseCall], NDArray[np.uint8]]


class Peer:
    def __init__(self, address: str, triton_name: str) -> None:
        self._triton_name = triton_name
        self._key = as_metadata([os.environ.get(KEY_VARIABLE, "")])
        self._channel = grpc.insecure_channel(address, options=CHANNEL_OPTIONS)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    def close(self) -> None:
        self._channel.close()

    @contextlib.contextmanager
    def lease(self, name: str, seconds: float) -> Iterator[Ask]:
        """One stream for all of a lease's calls, so that a proxy keeps them on one replica."""
        outgoing: queue.SimpleQueue[service_pb2.ModelInferRequest | None] = queue.SimpleQueue()
        responses = self._stub.ModelStreamInfer(
            iter(outgoing.get, None), timeout=seconds, metadata=self._key
        )

        def ask(call: LeaseCall) -> NDArray[np.uint8]:
            outgoing.put(self._pack(call))
            try:
                return _unpack(next(responses, None))
            except grpc.RpcError as error:
                raise _unavailable(f"{error.code().name}: {error.details()}") from None

        try:
            yield ask
        finally:
            # Read to its end, since a gRPC cancel can leave Triton unable to unload the model.
            outgoing.put(self._pack(Finish(lease=name)))
            outgoing.put(None)
            with contextlib.suppress(grpc.RpcError):
                list(responses)

    def _pack(self, call: LeaseCall) -> service_pb2.ModelInferRequest:
        request = service_pb2.ModelInferRequest(model_name=self._triton_name)
        tensor = request.inputs.add(name=tensors.CALL, datatype="BYTES", shape=[1])
        tensor.contents.bytes_contents.append(encode_call(call))
        return request


def _unpack(response: service_pb2.ModelStreamInferResponse | None) -> NDArray[np.uint8]:
    if response is None or response.error_message:
        raise _unavailable(response.error_message if response else "The stream ended early.")
    result = response.infer_response
    data = np.frombuffer(b"".join(result.raw_output_contents), np.uint8)
    return data.reshape(result.outputs[0].shape) if data.size else data


def _unavailable(message: str) -> RequestError:
    return RequestError(ErrorCode.UNAVAILABLE, message)
