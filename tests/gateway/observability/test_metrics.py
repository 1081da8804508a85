import json
import re
from pathlib import Path

DOCS = Path(__file__).parents[3] / "docs"
METRIC_NAME = r"(?:vllm:|despina:|http_)\w+"


async def test_metrics_count_what_was_served(gateway):
    async with gateway() as client:
        generated = await client.metric("vllm:generation_tokens_total", model_name="long")
        await client.complete(prompt=[5, 6, 7], max_tokens=10, n=2)
        await client.post(prompt=[10**6])

        expected = {
            "vllm:generation_tokens_total": generated + 20,
            "vllm:request_generation_tokens_sum": 20,
            "vllm:request_prompt_tokens_sum": 3,
            "vllm:time_to_first_token_seconds_count": 1,
            "vllm:inter_token_latency_seconds_count": 18,
            "vllm:e2e_request_latency_seconds_count": 1,
            "despina:healthy": 1,
        }
        assert {name: await client.metric(name) for name in expected} == expected
        assert await client.metric("vllm:request_success_total", finished_reason="length") == 2
        assert await client.metric("despina:request_failure_total", code="invalid_request") == 1
        assert await client.metric("http_requests_total", handler="/v1/completions") == 2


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
