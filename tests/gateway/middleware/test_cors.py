ALLOW_ORIGIN = "Access-Control-Allow-Origin"
APP = "https://app.example"


async def preflight(client, origin=APP, method="POST", headers="content-type, authorization"):
    asked = {"Access-Control-Request-Method": method, "Access-Control-Request-Headers": headers}
    return await client.send("OPTIONS", "/v1/completions", headers={"Origin": origin, **asked})


async def test_no_origin_is_allowed_by_default(narrow):
    assert not (await preflight(narrow)).ok
    assert ALLOW_ORIGIN not in (await narrow.post({"Origin": APP})).headers


async def test_a_listed_origin_can_read_streams_and_errors(gateway):
    async with gateway(allowed_origins=[APP], api_key="key", allow_credentials=True) as client:
        answer = await preflight(client)
        stream = await client.post({"Origin": APP, "x-api-key": "key"}, stream=True)
        refusal = await client.post({"Origin": APP})
        stranger = await client.post({"Origin": "https://other.example", "x-api-key": "key"})

    assert [response.status for response in (answer, stream, refusal)] == [204, 200, 401]
    assert answer.headers["Access-Control-Allow-Headers"] == "content-type, authorization"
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
