PROMPT = "A conversation that is long enough to fill a few blocks of the pool. " * 3


async def create(client):
    return (await (await client.send("POST", "/v1/sessions")).json())["id"]


async def delete(client, session_id):
    return (await client.send("DELETE", f"/v1/sessions/{session_id}")).status


async def kept_blocks(client, session_id):
    uses = (await client.get("/v1/debug/sessions"))["models"]["long"]
    return sum(use["num_blocks"] for use in uses if use["id_prefix"] == session_id[:8])


async def test_a_session_keeps_blocks_until_it_is_deleted_and_changes_no_answer(narrow):
    session_id = await create(narrow)
    headers = {"X-Session-Id": session_id}

    answer = await narrow.text(prompt=PROMPT, headers=headers)
    assert await kept_blocks(narrow, session_id) > 0
    again = await narrow.complete(prompt=PROMPT + answer, headers=headers)
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    assert await delete(narrow, session_id) == 200
    assert await kept_blocks(narrow, session_id) == 0
    assert await delete(narrow, session_id) == 404
    assert await narrow.text(prompt=PROMPT, headers=headers) == answer
    assert await narrow.text(prompt=PROMPT, cache_salt="cold") == answer


async def test_the_least_recently_used_session_is_dropped(narrow):
    used, unused = await create(narrow), await create(narrow)
    await narrow.text(headers={"X-Session-Id": used})

    newest = await create(narrow)

    assert (await narrow.get("/v1/status"))["active_sessions"] == 2
    assert [await delete(narrow, name) for name in (unused, used, newest)] == [404, 200, 200]


async def test_an_unusable_session_id_is_a_400(narrow):
    for session_id in ("x" * 2000, "séance"):
        response = await narrow.post(headers={"X-Session-Id": session_id})
        assert (response.status, (await response.json())["error"]["param"]) == (400, "X-Session-Id")
