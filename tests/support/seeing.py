"""Asks things of a server that has a vision model."""

import numpy as np
from tritonclient.grpc import InferenceServerClient

from despina.protocol.tensors import vision_name
from tests.support.direct import Direct, tensor
from tests.support.vision import fingerprint, recorded


def assert_answers_as_recorded(server, name, case, tolerance):
    _, reply = server.post(
        "/v1/chat/completions",
        messages=case.messages,
        mm_processor_kwargs=case.options,
        max_tokens=8,
        temperature=0,
        logprobs=True,
        top_logprobs=5,
        return_token_ids=True,
    )
    right, choice = recorded()[name], reply["choices"][0]
    assert fingerprint(reply["prompt_token_ids"], np.int32) == right["prompt_ids"]
    assert choice["token_ids"] == right["output_ids"]
    assert choice["message"]["content"] == right["text"]
    tokens = choice["logprobs"]["content"]
    logprobs = [[each["logprob"] for each in token["top_logprobs"]] for token in tokens]
    np.testing.assert_allclose(logprobs, right["top_logprobs"][: len(tokens)], atol=tolerance)


def encode(server, model_id, **inputs):
    """Calls the vision model as another service would."""
    with InferenceServerClient(server.grpc_address) as client:
        result = client.infer(vision_name(model_id), [tensor(*item) for item in inputs.items()])
    return result.as_numpy("image_embeds"), result.as_numpy("image_grids")


def count_encodings(server, model_id):
    return Direct(server, model_id).status().totals.encoded_tiles
