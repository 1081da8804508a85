"""Calls `retrieve`, and then streams the answer of the decoder `chat`."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import triton_python_backend_utils as pb_utils

# A call holds one of the 32 threads with which Triton also sends this model's responses.
MAX_ANSWERS_AT_ONCE = 16
FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def initialize(self, args):
        self.threads = ThreadPoolExecutor(MAX_ANSWERS_AT_ONCE)

    def execute(self, requests):
        for request in requests:
            self.threads.submit(respond, request, request.get_response_sender())

    def finalize(self):
        self.threads.shutdown()


def respond(request, sender):
    try:
        for piece in answer(request, sender.is_cancelled):
            sender.send(pb_utils.InferenceResponse([piece]))
    except Exception as error:
        sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error))), FINAL)
    else:
        sender.send(flags=FINAL)


def answer(request, is_cancelled):
    # A cancel names its request by id, so the id must be unique.
    request_id = f"{request.request_id()}/{uuid.uuid4().hex}"

    def call(model, inputs, output):
        responses = pb_utils.InferenceRequest(
            model_name=model,
            request_id=request_id,
            # They hold the caller's traceparent, and say whose key it has.
            parameters=json.loads(request.parameters()),
            inputs=inputs,
            requested_output_names=[output],
        ).exec(decoupled=True)
        for response in responses:
            if response.has_error():
                raise pb_utils.TritonModelException(response.error().message())
            yield from response.output_tensors()

    inputs = {tensor.name(): tensor for tensor in request.inputs()}
    [messages] = call("retrieve", [inputs.pop("question")], "messages")
    for piece in call("chat", [messages, flag("stream"), *inputs.values()], "text_output"):
        # Triton does not pass a cancel on. The decoder then ends this loop with an error.
        if is_cancelled():
            list(call("chat", [flag("cancel")], "text_output"))
        else:
            yield piece


def flag(name):
    return pb_utils.Tensor(name, np.array([True]))
