import asyncio
import json
import re
from collections import Counter
from pathlib import Path

from tritonclient.grpc import InferenceServerClient

from tests.support.direct import Direct
from tests.support.gateway import Client, eventually

DOCS = Path(__file__).parents[3] / "docs"
METRIC_NAME = r"(?:vllm:|despina:|http_)\w+"


async def counts(client):
    """By name, and by reason or code where there is one."""
    found = Counter()
    for name, labels, value, *_ in await client.metrics():
        found[f"{name} {labels.get('finished_reason', labels.get('code', ''))}".strip()] += value
    return found


async def test_a_request_counts_once_whichever_way_it_came(gateway, narrow_server):
    async with gateway() as client:
        before = await counts(client)
        await client.complete(prompt=[5, 6, 7], max_tokens=10, n=2)
        await client.post(prompt=[10**6])
        await asyncio.to_thread(Direct(narrow_server, "long").generate, [5, 6], max_tokens=5)
        gained = await counts(client) - before

        expected = {
            "vllm:generation_tokens_total": 25,
            "vllm:request_generation_tokens_sum": 25,
            "vllm:request_prompt_tokens_sum": 5,
            "vllm:time_to_first_token_seconds_count": 2,
            "vllm:inter_token_latency_seconds_count": 18 + 4,
            "vllm:e2e_request_latency_seconds_count": 2,
            "vllm:request_success_total length": 3,
            "despina:request_failure_total invalid_request": 1,
        }
        assert {name: gained[name] for name in expected} == expected
        assert await client.metric("despina:healthy") == 1
        assert await client.metric("http_requests_total", handler="/v1/completions") == 2


async def test_the_gateway_records_a_request_that_no_model_saw(gateway, caplog):
    caplog.set_level("INFO", "despina_gateway")
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    chat = {"messages": [{"role": "user", "content": [picture]}]}
    async with gateway() as client:
        before = await counts(client)
        await client.send("POST", "/v1/chat/completions", json=chat, headers={"X-Request-Id": "a"})
        await client.post(prompt=[10**6])
        assert (await counts(client) - before)["despina:request_failure_total invalid_request"] == 2

    [line] = [line for line in caplog.messages if line.startswith("request=")]
    assert line.startswith("request=a via=gateway model=long version=none outcome=invalid_request")


async def test_the_servers_log_has_the_decoders_line_and_none_of_tritons_chatter(
    narrow_server, narrow
):
    await narrow.complete({"X-Request-Id": "job-23"}, prompt=[5, 6, 7])

    async def lines():
        return re.findall(r" INFO .*request=job-23 (.*) cached", narrow_server.log)

    assert await eventually(lines) == [
        "via=gateway model=long version=1 outcome=length prompt_tokens=3"
    ]
    assert "Triton:" not in narrow_server.log


async def test_probes_and_scrapes_are_no_inference_of_the_decoder(narrow_server, gateway):
    def num_inferences():
        with InferenceServerClient(narrow_server.grpc_address) as client:
            return client.get_inference_statistics("long").model_stats[0].inference_count

    probes = ("/health", "/metrics", "/v1/status", "/load", "/is_sleeping", "/v1/admin/models")
    async with gateway(enable_admin_endpoints=True, enable_sleep_mode=True) as client:
        before = num_inferences()
        for path in probes * 3:
            assert (await client.send("GET", path)).status == 200
        assert num_inferences() <= before + 1  # An earlier test's stream may close meanwhile.


async def test_a_model_keeps_its_counts_when_it_is_unloaded(tiny_server):
    async with Client(tiny_server.url) as client:
        await client.complete()
        before = await client.metric("vllm:request_success_total")
        await client.complete()
        assert (await client.send("DELETE", "/v1/admin/models/tiny")).status == 200
        assert await client.metric("vllm:request_success_total") == before + 1
        assert (await client.send("POST", "/v1/admin/models/tiny/load")).status == 200
        await client.complete()
        assert await client.metric("vllm:request_success_total") == before + 2


async def labels_by_metric(client):
    await client.complete()
    await client.post(prompt=[10**6])
    return {sample.name: sample.labels.keys() for sample in await client.metrics()}


async def test_the_dashboard_asks_only_for_metrics_and_labels_that_exist(narrow):
    served = await labels_by_metric(narrow)
    panels = json.loads((DOCS / "grafana-dashboard.json").read_text())["panels"]

    for target in (target for panel in panels for target in panel["targets"]):
        names = re.findall(METRIC_NAME, target["expr"])
        labels = re.findall(r"(?:by \(|\{+)(\w+)", target["expr"] + target["legendFormat"])
        assert names
        for name in names:
            assert set(labels) <= served[name], target["expr"]


async def test_the_manual_lists_exactly_the_metrics_that_are_served(narrow):
    served = {re.sub("_(bucket|count|sum)$", "", name) for name in await labels_by_metric(narrow)}

    page = (DOCS / "reference/monitoring.md").read_text()
    assert set(re.findall(f"`({METRIC_NAME})`", page)) == served
