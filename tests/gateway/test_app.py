import pytest

from tests.support.gateway import completion


@pytest.mark.parametrize("prefix", ["", "/team/llm"])
async def test_routes_answer_with_and_without_the_root_path(gateway, prefix):
    async with gateway(root_path="team/llm/", api_key="key") as client:
        await client.wait_for_health()
        path, key = f"{prefix}/v1/completions", {"x-api-key": "key"}

        assert (await client.send("POST", path, json=completion(), headers=key)).status == 200
        assert (await client.send("POST", path, json=completion())).status == 401
        assert (await client.send("GET", f"{prefix}/health")).status == 200
        assert (await client.send("GET", f"{prefix}/")).status == 200


@pytest.mark.parametrize("route", ["config", "sessions", "kv", "trace"])
async def test_debug_routes_are_off_by_default(gateway, route):
    async with gateway() as client:
        assert (await client.send("GET", f"/v1/debug/{route}")).status == 404
