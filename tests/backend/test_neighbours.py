"""A headless server with the example ensemble and BLS model, as its operator sees it."""

import json
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.direct import Direct, Refused
from tests.support.encoders import MINILM
from tests.support.ports import free_ports
from tests.support.server import Server, run_despina, wait_for

EXAMPLES = Path(__file__).parents[2] / "examples/neighbours"
QUESTION = "Where can I print?"
GREEDY = {"temperature": 0, "max_tokens": 12}
ENDLESS = {"max_tokens": 2000, "n": 32, "ignore_eos": True}
STREAMING = {"ask_ensemble": {"stream": True}, "ask_bls": {}}
KEY, OTHER_KEY = "secret", "another"


@pytest.fixture(scope="module")
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            [resource] = ExportTraceServiceRequest.FromString(body).resource_spans
            collector.spans += resource.scope_spans[0].spans
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as collector:
        collector.spans = []
        threading.Thread(target=collector.serve_forever).start()
        yield collector
        collector.shutdown()


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model, collector):
    repository = shutil.copytree(EXAMPLES, tmp_path_factory.mktemp("neighbours") / "repository")
    for name, model in ("chat", tiny_model), ("embed", MINILM):
        run_despina("convert", model, "--model-id", name, "--out", repository).check_returncode()
    (repository / "resnet/1").mkdir(parents=True)
    (repository / "resnet/config.pbtxt").write_text('backend: "tensorrt"')
    (health_port,) = free_ports(1)
    flags = ["--headless", "--health-port", health_port, "--threads", 1]
    flags += ["--otlp-traces-endpoint", f"http://127.0.0.1:{collector.server_port}/v1/traces"]
    flags += ["--api-key", KEY, OTHER_KEY]
    with Server(repository, *flags, env={"OTEL_BSP_SCHEDULE_DELAY": "100"}) as server:
        server.health_port = health_port
        yield server


def outcome_of(server, request_id):
    pattern = rf"request={request_id}\S* via=triton model=chat .*outcome=(\w+)"
    wait_for(lambda: re.search(pattern, server.log))
    [outcome] = re.findall(pattern, server.log)
    return outcome


def scrape(server, key):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return server.request("GET", "/metrics", port=server.health_port, headers=headers)


def successes(server, model):
    families = text_string_to_metric_families(scrape(server, KEY)[1])
    [family] = (each for each in families if each.name == "vllm:request_success")
    return sum(each.value for each in family.samples if each.labels["model_name"] == model)


@pytest.mark.parametrize("name", STREAMING)
def test_it_answers_from_the_nearest_passage(server, name):
    [retrieved] = Direct(server, "retrieve", KEY).call(question=QUESTION)
    chat = json.loads(retrieved["messages"][0])
    assert chat[0]["content"].startswith("The printer is on the second floor")

    caller = Direct(server, name, KEY)
    pieces = caller.call(GREEDY, request_id=f"whole-{name}", question=QUESTION, **STREAMING[name])
    expected = Direct(server, "chat", KEY).generate(chat, **GREEDY)["text"]
    assert len(pieces) > 1
    assert "".join(piece["text_output"][0] for piece in pieces) == expected
    assert outcome_of(server, f"whole-{name}") == "length"
    with pytest.raises(Refused, match=r"invalid_request: .*temperature"):
        caller.call({"temperature": -1}, question=QUESTION)


@pytest.mark.parametrize("name", STREAMING)
def test_cancelling_it_stops_the_decoder(server, name):
    inputs = {"question": QUESTION, **STREAMING[name]}
    with Direct(server, name, KEY).open(ENDLESS, request_id=f"cut-{name}", **inputs) as pieces:
        next(pieces)
    assert outcome_of(server, f"cut-{name}") == "cancelled"


def test_a_cancel_with_another_key_ends_nothing(server):
    options = {"max_tokens": 500, "ignore_eos": True}
    chat = Direct(server, "chat", KEY)
    with chat.open(options, request_id="mine", text_input="a", stream=True) as pieces:
        next(pieces)
        Direct(server, "chat", OTHER_KEY).call(request_id="mine", cancel=True)
        list(pieces)
    assert outcome_of(server, "mine") == "length"


@pytest.mark.parametrize("name", STREAMING)
def test_the_decoders_span_is_in_the_callers_trace(server, collector, name):
    trace_id, parent_id = name.encode().hex().ljust(32, "0"), "b7ad6b7169203331"
    caller = Direct(server, name, KEY, traceparent=f"00-{trace_id}-{parent_id}-01")
    caller.call(GREEDY, question=QUESTION)

    def spans():
        return [span for span in collector.spans if span.trace_id.hex() == trace_id]

    wait_for(spans)
    [span] = spans()
    attributes = {attribute.key: attribute.value for attribute in span.attributes}
    assert span.parent_span_id.hex() == parent_id
    assert attributes["gen_ai.usage.completion_tokens"].int_value == GREEDY["max_tokens"]


def test_it_is_scraped_with_no_gateway_by_who_has_the_key(server):
    Direct(server, "retrieve", KEY).call(question=QUESTION)  # It embeds its passages once.
    before = {model: successes(server, model) for model in ("chat", "embed")}
    Direct(server, "ask_ensemble", KEY).call(GREEDY, question=QUESTION)
    wait_for(lambda: successes(server, "embed") == before["embed"] + 1)
    assert successes(server, "chat") == before["chat"] + 1

    status, text = scrape(server, None)
    assert status == 200 and "despina_queue_depth" in text and "chat" not in text
    assert scrape(server, "wrong")[0] == 401


def test_the_example_client_shows_its_key(server):
    client = [sys.executable, EXAMPLES.parent / "grpc_client.py", "Hi", "--cancel-after", "1"]
    client += ["--url", server.grpc_address, "--model", "chat", "--api-key"]
    assert [subprocess.run([*client, key]).returncode for key in (KEY, "wrong")] == [0, 1]


def test_the_log_names_a_model_without_its_backend_and_has_no_chatter(server):
    assert "'resnet' is not served, since this Triton has no 'tensorrt' backend" in server.log
    assert "Triton:" not in server.log
