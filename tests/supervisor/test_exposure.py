"""What Triton's ports offer, and to whom."""

import json
import logging

import psutil
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from despina.protocol import tensors
from despina.protocol.calls import SaveCache, SetKvBudget
from despina.protocol.catalogue import MANAGER, Ensure, Unload
from despina.supervisor.installation import warn_if_exposed
from despina.supervisor.settings import TritonSettings
from despina.supervisor.triton import Triton
from tests.support.direct import Direct, Refused
from tests.support.ports import free_ports, triton_on_free_ports

GRPC_CALLS = {
    "shared memory": lambda client: client.get_system_shared_memory_status(),
    "trace": lambda client: client.get_trace_settings(),
    "logging": lambda client: client.get_log_settings(),
}


def listening(processes):
    """The address of each TCP port."""
    sockets = [each for process in processes for each in process.net_connections()]
    return {
        each.laddr.port: each.laddr.ip.removeprefix("::ffff:")
        for each in sockets
        if each.status == "LISTEN"
    }


@pytest.fixture
def client(tiny_server):
    with tritonclient.grpc.InferenceServerClient(tiny_server.grpc_address) as client:
        yield client


@pytest.mark.parametrize(
    "route",
    [
        "GET /v2/systemsharedmemory/status",
        "GET /v2/trace/setting",
        "GET /v2/models/tiny/trace/setting",
        "GET /v2/logging",
        "POST /v2/repository/models/absent/load",
        "POST /v2/repository/models/absent/unload",
    ],
)
def test_http_routes_that_no_caller_needs_are_locked(tiny_server, route):
    status, reply = tiny_server.request(*route.split(), port=tiny_server.triton_http_port)
    assert status == 403 and "triton-unrestricted" in reply


@pytest.mark.parametrize("route", ["health/ready", "models/tiny/config", "models/tiny/stats"])
def test_the_other_http_routes_are_open(tiny_server, route):
    assert tiny_server.request("GET", f"/v2/{route}", port=tiny_server.triton_http_port)[0] == 200


@pytest.mark.parametrize("call", GRPC_CALLS)
def test_grpc_calls_that_no_caller_needs_are_locked(client, call):
    with pytest.raises(InferenceServerException, match="triton-unrestricted"):
        GRPC_CALLS[call](client)


@pytest.mark.parametrize(
    ("name", "extras"),
    [
        ("absent", {"config": "{}"}),
        ("absent", {"config": "{}", "files": {"file:1/notes.txt": b""}}),
        ("nested/absent", {}),
        (".absent", {}),
    ],
)
def test_a_load_may_only_name_a_model_of_the_repository(client, name, extras):
    with pytest.raises(InferenceServerException, match=r"may only name .* --triton-unrestricted"):
        client.load_model(name, **extras)


def test_one_flag_opens_the_rest_and_another_places_the_http_port(tmp_path):
    settings = triton_on_free_ports(
        all_ports=True, triton_unrestricted=True, triton_http_host="127.0.0.2"
    )
    with (
        Triton(tmp_path, settings),
        tritonclient.grpc.InferenceServerClient(settings.grpc_address) as client,
    ):
        for call in GRPC_CALLS.values():
            call(client)
        with pytest.raises(InferenceServerException, match="failed to load 'absent'"):
            client.load_model("absent", config="{}")
        hosts = listening(psutil.Process().children())
    assert hosts[settings.triton_http_port] == "127.0.0.2"
    assert hosts[settings.triton_metrics_port] == "127.0.0.1"


@pytest.mark.parametrize(
    ("settings", "warnings"),
    [
        ({}, []),
        ({"triton_host": "localhost", "triton_unrestricted": True}, []),
        ({"triton_host": "0.0.0.0", "triton_unrestricted": True, "api_key": "k"}, []),
        ({"triton_host": "0.0.0.0"}, ["Set an --api-key"]),
        ({"triton_http_host": "0.0.0.0"}, ["Set an --api-key"]),
        ({"triton_host": "", "triton_unrestricted": True}, ["can run code"]),
    ],
)
def test_an_address_beyond_loopback_is_warned_of(settings, warnings, caplog):
    with caplog.at_level(logging.WARNING):
        warn_if_exposed(TritonSettings(**settings))
    assert all(words in line for words, line in zip(warnings, caplog.messages, strict=True))


def test_unless_more_are_asked_for_only_the_grpc_port_is_open(tmp_path):
    [port] = free_ports(1)
    earlier = set(psutil.Process().children())
    with Triton(tmp_path, TritonSettings(triton_grpc_port=port)) as triton:
        assert triton.loaded_models() == []
        assert listening(set(psutil.Process().children()) - earlier) == {port: "127.0.0.1"}


def test_a_web_page_may_not_call_tritons_http_port(tiny_server):
    headers = {"Origin": "https://other.example", "Content-Type": "text/plain"}
    call = ("POST", "/v2/models/tiny/generate", {"text_input": "Once", "max_tokens": 1})
    assert tiny_server.request(*call, tiny_server.triton_http_port, headers)[0] == 403
    assert tiny_server.request(*call, tiny_server.triton_http_port)[0] == 200


def test_no_grpc_caller_is_the_operator_unless_the_admin_routes_are_on(scripted_server):
    def answer(name, call):
        [response] = Direct(scripted_server, name).call(**{tensors.CALL: call.model_dump_json()})
        return json.loads(response[tensors.EVENTS][0])

    for call in (Ensure, Unload):
        refusal = answer(MANAGER, call(model="scripted", is_operator=True))
        assert "--enable-admin-endpoints" in refusal["message"]
    assert answer(MANAGER, Ensure(model="scripted"))["description"]
    for call in (SetKvBudget(num_bytes=0), SaveCache()):
        with pytest.raises(Refused, match="Only despina serve"):
            answer("scripted", call)
