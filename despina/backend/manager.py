"""The Triton model through which a gateway reaches the model manager. It only passes bytes on."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from despina.backend.stand_in import start_stand_in
from despina.protocol import tensors

#: A call may wait for a load. Further calls wait for one of these to end.
_MAX_CALLS = 256


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        start_stand_in()
        self._address = json.loads(args["model_config"])["parameters"]["socket"]["string_value"]
        self._callers = ThreadPoolExecutor(_MAX_CALLS)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            call = pb_utils.get_input_tensor_by_name(request, tensors.CALL).as_numpy()[0]
            self._callers.submit(self._pass_on, call, request.get_response_sender())

    def _pass_on(self, call: bytes, sender: Any) -> None:
        try:
            answer = pb_utils.Tensor(tensors.EVENTS, np.array([self._ask(call)], object))
            response = pb_utils.InferenceResponse([answer])
        except OSError as error:
            failure = pb_utils.TritonError(f"The model manager does not answer: {error}")
            response = pb_utils.InferenceResponse(error=failure)
        sender.send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def _ask(self, call: bytes) -> bytes:
        with socket.socket(socket.AF_UNIX) as line, line.makefile("rb") as answer:
            line.connect(self._address)
            line.sendall(call)
            line.shutdown(socket.SHUT_WR)
            return answer.read()
