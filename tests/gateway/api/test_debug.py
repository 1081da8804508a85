import json


async def test_debug_routes_show_state_but_no_key_prompt_or_session_id(gateway):
    async with gateway(enable_debug_endpoints=True, api_key="hush-key") as client:
        client.http.headers["x-api-key"] = "hush-key"
        await client.text(prompt="hush-prompt " * 8, headers={"X-Session-Id": "hush-id"})

        routes = ("config", "sessions", "kv", "trace")
        config, sessions, kv, trace = [await client.get(f"/v1/debug/{name}") for name in routes]

    assert config["models"]["long"]["settings"]["max_num_seqs"] == 2
    assert config["gateway"]["enable_debug_endpoints"]
    [session] = sessions["sessions"]
    assert session["id_prefix"] in [use["id_prefix"] for use in sessions["models"]["long"]]
    assert kv["models"]["long"]["num_cached_blocks"] > 0
    assert trace["traceEvents"]
    assert "hush" not in json.dumps([config, sessions, kv, trace])
