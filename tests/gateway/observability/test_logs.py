import json
import logging

import pytest

from despina.contract.errors import SetupError
from despina_gateway.observability.logs import configure_logging
from despina_gateway.settings import GatewaySettings
from tests.support.gateway import Client, eventually, gateway_command


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "despina_gateway")
    return caplog


async def test_prompts_are_logged_when_asked_escaped_and_cut(gateway, log):
    async with gateway(enable_log_requests=True, max_log_len=9) as client:
        await client.text(prompt="one\ntwo three four")

    assert r"prompt: 'one\ntwo t'" in log.text
    assert "output" not in log.text


async def test_replies_are_logged_when_asked_but_not_their_prompts(gateway, log):
    async with gateway(enable_log_outputs=True, enable_log_deltas=True) as client:
        text = await client.text(prompt="hush", max_tokens=3)

    assert f"output of choice 0 (done): {text!r}" in log.text
    assert log.text.count("delta of choice 0") == 3
    assert "hush" not in log.text


async def test_a_working_model_gets_a_summary_line(gateway, log):
    async with gateway(log_stats_interval=0.05) as client:

        async def has_a_line():
            await client.text()
            return "tokens/s" in log.text

        await eventually(has_a_line)

    assert "long: prompt " in log.text and " waiting, KV pool " in log.text


async def test_a_config_file_decides_where_the_log_goes(narrow_server, tmp_path):
    config = {
        "version": 1,
        "handlers": {"file": {"class": "logging.FileHandler", "filename": f"{tmp_path}/out.log"}},
        "root": {"handlers": ["file"], "level": "INFO"},
    }
    (tmp_path / "log.json").write_text(json.dumps(config))

    flags = ("--log-config-file", tmp_path / "log.json")
    with gateway_command(narrow_server.grpc_address, *flags) as (_, url):
        async with Client(url) as client:
            await client.wait_for_health()
            await client.get("/v1/models")

    assert "GET /v1/models 200" in (tmp_path / "out.log").read_text()


def test_a_bad_config_file_is_named(tmp_path):
    (tmp_path / "log.json").write_text("[]")

    with pytest.raises(SetupError, match=r"log\.json"):
        configure_logging(GatewaySettings(log_config_file=tmp_path / "log.json"))
