import json
import subprocess
import sys

import pytest

from despina.errors import SetupError
from despina_gateway.main import configure_logging
from despina_gateway.settings import GatewaySettings, Plan
from tests.support.gateway import Client, gateway_command
from tests.support.ports import free_ports


def test_a_child_gateway_stops_when_its_parent_has_gone(narrow_server):
    settings = GatewaySettings(triton_url=narrow_server.grpc_address, port=free_ports(1)[0])

    child = subprocess.run(
        [sys.executable, "-m", "despina_gateway"], input=Plan(settings=settings).as_line()
    )

    assert child.returncode == 0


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
