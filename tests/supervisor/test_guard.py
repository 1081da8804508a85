"""A key covers every port, and keeps its holder's data from the holders of other keys."""

import json
from pathlib import Path

import grpc
import psutil
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from despina.supervisor.triton import Triton
from tests.support.direct import Direct, Refused, tensor
from tests.support.ports import triton_on_free_ports
from tests.support.server import PATIENCE, Server, wait_for

ONE, TWO = "first-secret", "second-secret"
NEIGHBOUR = """
import numpy as np, triton_python_backend_utils as triton

class TritonPythonModel:
    def execute(self, requests):
        seen = [np.array([each.parameters()], object) for each in requests]
        return [triton.InferenceResponse([triton.Tensor("seen", each)]) for each in seen]
"""
NEIGHBOUR_CONFIG = """
backend: "python"
input [{ name: "text", data_type: TYPE_STRING, dims: [1] }]
output [{ name: "seen", data_type: TYPE_STRING, dims: [1] }]
"""
GRPC_CALLS = {
    "metadata": lambda client, **key: client.get_model_metadata("tiny", **key),
    "config": lambda client, **key: client.get_model_config("tiny", **key),
    "statistics": lambda client, **key: client.get_inference_statistics(**key),
    "index": lambda client, **key: client.get_model_repository_index(**key),
    "load": lambda client, **key: client.load_model("tiny_logits", **key),
}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def server(tiny_model):
    with Server(tiny_model, "--threads", 1, "--api-key", ONE, TWO, all_ports=True) as server:
        yield server


@pytest.fixture
def client(server):
    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
        yield client


@pytest.mark.parametrize("call", GRPC_CALLS)
def test_a_grpc_call_needs_a_key(client, call):
    for headers in (None, bearer("wrong"), {"despina-scope": "guessed"}):
        with pytest.raises(InferenceServerException, match=r"UNAUTHENTICATED.*Bearer KEY"):
            GRPC_CALLS[call](client, headers=headers)
    GRPC_CALLS[call](client, headers=bearer(TWO))


def test_without_a_key_only_health_is_told(server, client):
    assert client.is_server_live() and client.is_server_ready()
    assert server.request("GET", "/v2/health/ready", port=server.triton_http_port)[0] == 200
    with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
        client.unload_model("tiny")
    for tensors in ({"text_input": "Once"}, {"despina_call": '{"op": "inspect"}'}):
        with pytest.raises((Refused, InferenceServerException), match=r"API key|no longer"):
            Direct(server, "tiny").call(**tensors)


def test_nothing_that_a_caller_sends_without_a_key_reaches_triton(server):
    assert server.request("GET", "/v2/health/live", {"a": 1}, server.triton_http_port)[0] == 401
    with grpc.insecure_channel(server.grpc_address) as channel:
        is_live = channel.unary_unary("/inference.GRPCInferenceService/ServerLive")
        assert is_live(b"\xff is no protobuf", timeout=PATIENCE) == is_live(b"") != b""


def test_tritons_own_errors_and_locks_pass_through(client):
    with pytest.raises(InferenceServerException, match=r"NOT_FOUND.*unknown model"):
        client.get_model_config("absent", headers=bearer(ONE))
    with pytest.raises(InferenceServerException, match="triton-unrestricted"):
        client.get_log_settings(headers=bearer(ONE))


def test_the_http_and_metrics_ports_need_a_key(server):
    metrics_port = int(server.triton_metrics_url.rpartition(":")[2])
    for *route, port, expected in [
        ("POST", "/v2/models/tiny/generate", server.triton_http_port, "text_output"),
        ("POST", "/v2/models/tiny/generate_stream", server.triton_http_port, "data: {"),
        ("GET", "/metrics", metrics_port, "nv_inference_count"),
    ]:
        body = {"text_input": "Once", "max_tokens": 2} if "POST" in route else None
        assert server.request(*route, body, port)[0] == 401
        status, reply = server.request(*route, body, port, bearer(TWO))
        assert status == 200 and expected in reply


def test_a_cancel_reaches_the_model(server):
    direct = Direct(server, "tiny", ONE)
    endless = {"max_tokens": 2000, "n": 64, "ignore_eos": True}
    before = direct.status().totals.generation_tokens
    with direct.open(endless, text_input="Once", stream=True) as responses:
        next(responses)
    wait_for(lambda: not direct.status().num_running + direct.status().num_waiting)
    assert direct.status().totals.generation_tokens - before < 64 * 1000


def test_a_prompt_is_cached_only_for_its_own_key_whichever_way_it_comes(server):
    prompt = "A private matter. " * 8

    def over_grpc(key):
        return Direct(server, "tiny", key).generate(prompt, max_tokens=1)["statistics"]

    def over_http(key):
        body, port = {"text_input": prompt, "max_tokens": 1}, server.triton_http_port
        reply = server.request("POST", "/v2/models/tiny/generate", body, port, bearer(key))[1]
        return json.loads(reply["statistics"])

    assert over_grpc(ONE)["cached_tokens"] == 0 < over_http(ONE)["cached_tokens"]
    assert over_http(TWO)["cached_tokens"] == 0 < over_grpc(TWO)["cached_tokens"]


def test_other_users_of_the_machine_can_read_no_prompt_and_no_secret(server):
    environment = server.triton.environ()
    lock = environment["TRITON_GRPC_LOCK"].rpartition("=")[2]
    command_lines = str([each.cmdline() for each in server.processes])
    assert len(lock) == 32 and not any(each in command_lines for each in (lock, ONE, TWO))
    shared = {each.path for each in server.triton.memory_maps() if "/dev/shm/" in each.path}
    assert shared and {Path(each).stat().st_mode & 0o777 for each in shared} == {0o600}


def test_the_servers_own_gateway_does_not_pay_for_the_guard(server):
    [guard] = filter(is_guard, server.processes)
    guard.suspend()
    try:
        body = {"prompt": "Once", "max_tokens": 2}
        assert server.request("POST", "/v1/completions", body, headers=bearer(TWO))[0] == 200
    finally:
        guard.resume()


def test_a_users_own_model_is_covered_and_never_sees_the_key(tmp_path):
    (tmp_path / "neighbour/1").mkdir(parents=True)
    (tmp_path / "neighbour/1/model.py").write_text(NEIGHBOUR)
    (tmp_path / "neighbour/config.pbtxt").write_text(NEIGHBOUR_CONFIG)
    settings = triton_on_free_ports(api_key=ONE)
    large = tensor("text", "x" * 2**23)
    with (
        Triton(tmp_path, settings, ["neighbour"]) as triton,
        tritonclient.grpc.InferenceServerClient(settings.grpc_address) as client,
    ):
        with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
            client.infer("neighbour", [large])
        headers = bearer(ONE) | {"traceparent": "00-trace"}
        [seen] = client.infer("neighbour", [large], headers=headers).as_numpy("seen")
        assert json.loads(seen).keys() == {"despina-scope", "traceparent"}
        assert ONE not in seen.decode()

        assert psutil.Process(triton.child.process.pid).net_connections("tcp") == []
        [guard] = (p for p in psutil.Process().children() if is_guard(p))
        guard.kill()
        assert "lost the guard" in wait_for(triton.fault)


def is_guard(process):
    return process.status() != psutil.STATUS_ZOMBIE and "guard" in process.cmdline()[-1]
