import json

import pytest

from despina.clients.bench.load import measure
from despina.clients.bench.settings import BenchSettings
from despina.errors import SetupError
from tests.support.ports import free_ports
from tests.support.server import run_despina

SMALL = {"streams": 2, "requests": 3, "input_tokens": 20, "output_tokens": 12}


def test_the_command_reports_the_servers_own_counts(tiny_server):
    flags = ("--streams", 3, "--requests", 5, "--input-tokens", 20, "--output-tokens", 12)

    result = run_despina("bench", "--url", tiny_server.url, *flags, "--json")

    report = json.loads(result.stdout)
    assert (report["model"], report["requests"], report["errors"]) == ("tiny", 5, [])
    assert (report["output_tokens"], report["cached_tokens"]) == (60, 0)
    assert 0 < report["time_to_first_token"]["p50"] < 1000 * report["seconds"]


async def test_a_seed_repeats_the_prompts(tiny_server):
    settings = BenchSettings(url=f"{tiny_server.url}/v1", endpoint="chat", seed=1, **SMALL)

    first, second = await measure(settings), await measure(settings)

    assert first.input_tokens == second.input_tokens
    assert second.cached_tokens > first.cached_tokens


async def test_a_failed_request_is_reported_and_not_measured(tiny_server):
    report = await measure(BenchSettings(url=tiny_server.url, **SMALL), ["Once", "long " * 5000])

    assert (report.requests, report.output_tokens) == (1, 12)
    assert "maximum context length" in report.errors[0]


async def test_a_run_stops_at_its_timeout(tiny_server):
    with pytest.raises(SetupError, match="--timeout"):
        await measure(BenchSettings(url=tiny_server.url, streams=1, requests=10_000, timeout=0.2))


async def test_no_server_is_one_clear_message():
    with pytest.raises(SetupError, match="Cannot connect"):
        await measure(BenchSettings(url=f"http://127.0.0.1:{free_ports(1)[0]}"))
