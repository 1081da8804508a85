import json
import queue

import numpy as np
import psutil
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from despina.cli.deployment import deployment_of
from despina.cli.flags import parse
from despina.errors import UsageError
from tests.support.gateway import Client
from tests.support.ports import free_ports
from tests.support.server import PATIENCE, Server, wait_for
from tests.support.streams import Stream

ASKED = {"model": "tiny", "prompt": "Once", "max_tokens": 30, "seed": 1, "logprobs": 1}
TWO_NODES = "--pipeline-parallel-size 2 --nnodes 2"


def answer(server):
    status, body = server.post("/v1/completions", **ASKED)
    return body["choices"] if status == 200 else None


def test_two_stages_on_one_machine_answer_as_one_process(tiny_model, tiny_server):
    with Server(tiny_model, "-pp", 2) as server:
        assert answer(server) == answer(tiny_server) is not None
        assert "Its 2 stages have 1 + 1 layers" in server.log
        assert server.loaded_in_triton() == {"tiny"}
        cpus = [set(server.stub(name).cpu_affinity()) for name in ("tiny", "tiny_stage1")]
        assert not cpus[0] & cpus[1]
        assert server.stop() == 0
        assert "ERROR" not in server.log


@pytest.fixture(scope="module")
def nodes(tiny_model):
    """Node 0, node 1, and a node 1 with another KV dtype."""
    shared = (tiny_model, *TWO_NODES.split(), "--master-port", *free_ports(1), "--threads", 1)
    shared += ("--pipeline-secret", "shared")
    later = (*shared, "--headless", "--node-rank", 1, "--triton-host", "127.0.0.2")
    first, unfit = Server(*shared), Server(*later, "--kv-cache-dtype", "int8")
    try:
        first.launch(), unfit.launch()
        wait_for(lambda: unfit.process.poll() or first.process.poll())
        with Server(*later) as second:
            wait_for(lambda: "Despina is ready" in first.log or first.process.poll())
            yield first, second, unfit
    finally:
        first.close(), unfit.close()


def test_a_node_that_differs_is_refused_and_the_right_one_is_then_taken(nodes, tiny_server):
    first, _, unfit = nodes
    refusal = "Stage 1 at 127.0.0.2 is refused, because it has another --kv-cache-dtype"
    assert unfit.process.returncode == 1
    assert refusal in unfit.log and refusal in first.log
    assert answer(first) == answer(tiny_server) is not None


def test_a_node_opens_one_port_which_serves_only_its_decoder(nodes):
    first, second, _ = nodes
    port = int(second.grpc_address.split(":")[1])
    listening = {
        tuple(each.laddr)
        for each in second.triton.net_connections()
        if each.status == psutil.CONN_LISTEN
    }
    assert [each for host, each in listening if host.endswith("127.0.0.2")] == [port]
    call = {"key": "guessed", "call": {"op": "assign", "first_layer": 0, "end_layer": 1}}
    data = np.frombuffer(json.dumps(call).encode(), np.uint8)
    tensor = tritonclient.grpc.InferInput("despina_call", data.shape, "UINT8")
    errors = queue.SimpleQueue()
    with tritonclient.grpc.InferenceServerClient(f"127.0.0.2:{port}") as client:
        client.start_stream(lambda result, error: errors.put(error))
        client.async_stream_infer("tiny_stage1", [tensor.set_data_from_numpy(data)])
        assert "only the decoder it joined" in str(errors.get(timeout=PATIENCE))
        with pytest.raises(InferenceServerException, match="restricted"):
            client.unload_model("tiny_stage1")
        with pytest.raises(InferenceServerException, match="restricted"):
            client.get_model_config("tiny_stage1")
    assert answer(first)


async def test_a_stage_that_dies_fails_its_streams_and_is_replaced(nodes, tiny_server):
    first, second, _ = nodes
    async with Client(first.url) as client:
        stream = await Stream.begin(client, prompt="Once", max_tokens=2000, temperature=0)
        second.stub("tiny_stage1").kill()
        outcome = await stream.outcome()
    assert "Stage 1 at 127.0.0.2" in outcome.error
    asked = {"prompt": "Once", "max_tokens": 2000, "temperature": 0, "ignore_eos": True}
    [whole] = tiny_server.post("/v1/completions", model="tiny", **asked)[1]["choices"]
    assert whole["text"].startswith(outcome.texts[0])
    assert wait_for(lambda: answer(first)) == answer(tiny_server)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-pp 3 --nnodes 2", "must be a multiple of --nnodes 2"),
        ("--nnodes 2", "must be a multiple of --nnodes 2"),
        (f"{TWO_NODES} --node-rank 2", "must be below --nnodes 2"),
        (TWO_NODES, "The nodes need a secret"),
        ("-pp 2 --master-addr node0", "need --nnodes 2 or more"),
        ("-pp 2 -dp 2", "--data-parallel-size does not work with"),
        ("-pp 2 --cpus 0", "Lower --pipeline-parallel-size"),
        (f"{TWO_NODES} --kv-offloading-size 1", "--kv-offloading-size does not work with"),
        (f"{TWO_NODES} --prefill-peers peer:8001", "--prefill-peers does not work with"),
        (f"{TWO_NODES} --enable-return-routed-experts", "routed-experts does not work with"),
        (f"{TWO_NODES} --node-rank 1 --master-addr node0", "Give --triton-host an address"),
        (f"{TWO_NODES} --node-rank 1 --health-port 8003", "--health-port is for node 0"),
        (f"{TWO_NODES} --node-rank 1 --port 1", "--port is the gateway's"),
    ],
)
def test_what_cannot_work_is_refused_before_the_conversion(flags, message):
    with pytest.raises(UsageError, match=message):
        deployment_of(parse(["serve", *flags.split()], {})[1])
