import pytest

ALLOW_ORIGIN = "Access-Control-Allow-Origin"
APP = "https://app.example"


async def preflight(client, origin=APP, method="POST", headers="content-type, authorization"):
    asked = {"Access-Control-Request-Method": method, "Access-Control-Request-Headers": headers}
    return await client.send("OPTIONS", "/v1/completions", headers={"Origin": origin, **asked})


async def test_no_origin_is_allowed_by_default(narrow):
    assert (await preflight(narrow)).status == 403
    body = '{"prompt": "Hi", "max_tokens": 1}'
    headers = {"Origin": APP, "Content-Type": "text/plain"}
    refusal = await narrow.send("POST", "/v1/completions", data=body, headers=headers)
    assert refusal.status == 403
    assert "--allowed-origins" in (await refusal.json())["error"]["message"]
    assert ALLOW_ORIGIN not in refusal.headers


def sent(client, origin=None, host=None, **others):
    headers = {"Origin": origin, "Host": host} | {k.replace("_", "-"): v for k, v in others.items()}
    port = client.url.rpartition(":")[2]
    return {name: value.replace("PORT", port) for name, value in headers.items() if value}


REBOUND = {"origin": "http://evil.example:PORT", "host": "evil.example:PORT"}
STRANGERS = {
    "a sandboxed frame": {"origin": "null"},
    "another local port": {"origin": "http://127.0.0.1:1"},
    "a sibling site": {
        "origin": "http://llm.lan:1",
        "host": "llm.lan",
        "Sec_Fetch_Site": "same-site",
    },
    "a broken origin": {"origin": "http://[:x"},
    "a rebound name": REBOUND,
    "a rebound name on a forwarded port": {"origin": "http://a.example:9", "host": "a.example:9"},
    "a rebound name that poses as a proxy": REBOUND
    | {"X_Forwarded_For": "10.0.0.1", "X_Forwarded_Proto": "https", "X_Despina_Page": "1"},
    "a site that calls a proxy": {"origin": APP, "host": "llm.lan", "X_Forwarded_Host": "llm.lan"},
}
FRIENDS = {
    "our page": {"origin": "http://127.0.0.1:PORT"},
    "our page at localhost": {"origin": "http://localhost:PORT", "host": "localhost:PORT"},
    "our page over IPv6": {"origin": "http://[::1]:PORT", "host": "[::1]:PORT"},
    "a program that uses another name": {"host": "host.docker.internal:PORT"},
    "an editor": {"origin": "vscode-webview://abc", "Sec_Fetch_Site": "cross-site"},
    "an extension": {"origin": "chrome-extension://abc"},
    "a desktop app": {"origin": "http://tauri.localhost"},
    "a proxy that keeps the host": {"origin": "http://llm.lan:81", "host": "llm.lan:81"},
    "a proxy that drops the port": {"origin": "http://llm.lan:81", "host": "llm.lan"},
    "a proxy that moves the host": {"origin": "http://llm.lan", "X_Forwarded_Host": "llm.lan"},
    "a silent proxy with TLS": {"origin": "https://llm.lan", "Sec_Fetch_Site": "same-origin"},
    "a silent proxy, for our page": {"origin": "http://llm.lan", "X_Despina_Page": "1"},
    "a proxy with TLS on our port": {"origin": "https://a.example:PORT", "host": "a.example:PORT"},
    "a container's forwarded port": {"origin": "http://192.168.1.2:9", "host": "192.168.1.2:9"},
    "a machine of the same network": {"origin": "http://nas:PORT", "host": "nas:PORT"},
}


@pytest.mark.parametrize("caller", [*STRANGERS, *FRIENDS])
async def test_only_other_sites_pages_are_refused(narrow, caller):
    response = await narrow.post(sent(narrow, **(STRANGERS | FRIENDS)[caller]), max_tokens=1)
    assert response.status == (200 if caller in FRIENDS else 403)


async def test_a_rebound_page_cannot_read_either(narrow):
    async def status(host, **others):
        headers = sent(narrow, host=host, Accept_Language="en", **others)
        return (await narrow.send("GET", "/v1/models", headers=headers)).status

    assert await status("evil.example:PORT") == await status("evil.example") == 403
    assert await status("localhost:PORT") == await status("llm.lan") == 200
    # Browsers send this only over TLS, which a proxy has ended.
    assert await status("llm.example", Sec_Fetch_Mode="navigate") == 200


@pytest.mark.parametrize("listed", ["https://App.example/", "*"])
async def test_a_listed_origin_needs_no_key(gateway, listed):
    async with gateway(allowed_origins=[listed]) as client:
        assert (await preflight(client)).ok
        response = await client.post({"Origin": APP})
    assert (response.status, response.headers[ALLOW_ORIGIN]) == (200, APP)


async def test_a_listed_origin_can_read_streams_and_errors(gateway):
    async with gateway(allowed_origins=[APP], api_key="key", allow_credentials=True) as client:
        answer = await preflight(client)
        stream = await client.post({"Origin": APP, "x-api-key": "key"}, stream=True)
        refusal = await client.post({"Origin": APP})
        stranger = await client.post({"Origin": "https://other.example", "x-api-key": "key"})

    assert [response.status for response in (answer, stream, refusal)] == [200, 200, 401]
    allowed = answer.headers["Access-Control-Allow-Headers"].lower().split(",")
    assert set(allowed) == {"content-type", "authorization"}
    for response in (answer, stream, refusal):
        assert response.headers[ALLOW_ORIGIN] == APP
        assert response.headers["Access-Control-Allow-Credentials"] == "true"
    assert ALLOW_ORIGIN not in stranger.headers


async def test_a_preflight_for_anything_unlisted_is_refused(gateway):
    lists = {"allowed_methods": ["POST"], "allowed_headers": ["Authorization"]}
    async with gateway(allowed_origins=[APP], **lists) as client:
        assert (await preflight(client)).ok
        assert not (await preflight(client, origin=f"{APP}.other.example")).ok
        assert not (await preflight(client, method="DELETE")).ok
        assert not (await preflight(client, headers="x-session-id")).ok
