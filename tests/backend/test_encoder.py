from concurrent.futures import Future

import numpy as np
import pytest
import tritonclient.grpc as triton

from tests.support.encoders import MINILM, REFERENCE

ENCODER = MINILM.replace("/", "_") + "_encoder"
CASES = REFERENCE["cases"]


@pytest.fixture
def client(minilm_server):
    with triton.InferenceServerClient(minilm_server.grpc_address) as client:
        yield client


def tensor(name, datatype, values):
    array = np.array(values, object if datatype == "BYTES" else np.int32)
    return triton.InferInput(name, array.shape, datatype).set_data_from_numpy(array)


def send(client, *inputs):
    future = Future()
    client.async_infer(ENCODER, inputs, lambda result, error: future.set_result(error or result))
    return future


def test_texts_give_the_recorded_vectors(client):
    texts = tensor("text_input", "BYTES", [[case["text"].encode()] for case in CASES])
    result = client.infer(ENCODER, [texts])
    wanted = np.array([case["vector"] for case in CASES])
    assert result.as_numpy("embedding") == pytest.approx(wanted, abs=1e-4)
    assert result.as_numpy("num_input_tokens").tolist() == [[len(case["ids"])] for case in CASES]


def test_requests_of_any_length_share_the_model_and_a_bad_one_fails_alone(client):
    # The others arrive while this one runs.
    slow = send(client, tensor("input_ids", "INT32", [[2000] * 512] * 6))
    rows = [case["ids"] for case in CASES]
    bad = [send(client, tensor("input_ids", "INT32", [row])) for row in ([10**6], [2000] * 513)]
    good = [send(client, tensor("input_ids", "INT32", [row])) for row in rows]
    for future, case in zip(good, CASES, strict=True):
        assert future.result().as_numpy("embedding")[0] == pytest.approx(case["vector"], abs=1e-4)
    assert "token id 1000000" in bad[0].result().message()
    assert "513 tokens" in bad[1].result().message()
    assert slow.result().as_numpy("embedding").shape == (6, 384)


def test_plain_json_works_on_tritons_http_port(minilm_server):
    body = {"text_input": "a " * 600, "truncate_prompt_tokens": 8}
    status, reply = minilm_server.request(
        "POST", f"/v2/models/{ENCODER}/generate", body, port=minilm_server.triton_http_port
    )
    assert (status, len(reply["embedding"]), reply["num_input_tokens"]) == (200, 384, 8)
