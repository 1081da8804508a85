"""Finds the line of passages.txt that is nearest to a question, with the model named `embed`."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

PASSAGES = Path(__file__).with_name("passages.txt").read_text("utf-8").splitlines()


def embed(texts):
    rows = np.array([[text.encode()] for text in texts], object)
    response = pb_utils.InferenceRequest(
        model_name="embed_encoder",
        inputs=[pb_utils.Tensor("text_input", rows)],
        requested_output_names=["embedding"],
    ).exec()
    if response.has_error():
        raise pb_utils.TritonModelException(response.error().message())
    return pb_utils.get_output_tensor_by_name(response, "embedding").as_numpy().copy()


@cache
def passage_vectors():
    """Triton allows no call to another model until this one has loaded."""
    return embed(PASSAGES)


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        question = pb_utils.get_input_tensor_by_name(request, "question").as_numpy()[0].decode()
        nearest = PASSAGES[np.argmax(passage_vectors() @ embed([question])[0])]
        prompt = f"{nearest}\n\nAnswer from the passage above: {question}"
        messages = json.dumps([{"role": "user", "content": prompt}])
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor("messages", np.array([messages.encode()], object))]
        )
