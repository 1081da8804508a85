"""Passes a stream's pieces on, and stops the decoder once the ensemble is cancelled.

Triton tells only the steps that start after a cancel. This one starts anew for every piece.
"""

import json

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        # Every step has the id of the ensemble's request, and its parameters.
        if request.is_cancelled() and request.request_id():
            cancel = pb_utils.InferenceRequest(
                model_name="chat",
                request_id=request.request_id(),
                parameters=json.loads(request.parameters()),
                inputs=[pb_utils.Tensor("cancel", np.array([True]))],
                requested_output_names=["text_output"],
            )
            list(cancel.exec(decoupled=True))
        piece = pb_utils.get_input_tensor_by_name(request, "piece").as_numpy()
        return pb_utils.InferenceResponse([pb_utils.Tensor("text_output", piece)])
