import re

import pytest


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": "Bearer one"}, 200),
        ({"Authorization": "bearer two"}, 200),
        ({"x-api-key": "two"}, 200),
        ({"Authorization": "Bearer wrong", "x-api-key": "one"}, 200),
        ({}, 401),
        ({"Authorization": "Bearer "}, 401),
        ({"Authorization": "Bearer on"}, 401),
        ({"Authorization": "Basic one"}, 401),
        ({"x-api-key": "öne"}, 401),
    ],
)
async def test_either_key_opens_in_either_header(gateway, headers, status):
    async with gateway(api_key=["one", "two"]) as client:
        assert (await client.post(headers)).status == status


async def test_the_key_guards_every_route_but_health_and_the_page(gateway):
    extras = {"enable_admin_endpoints": True, "enable_debug_endpoints": True}
    async with gateway(api_key="key", **extras) as client:
        document = await client.send("GET", "/openapi.json", headers={"x-api-key": "key"})
        paths = (await document.json())["paths"]
        assert {"/metrics", "/tokenize", "/v1/admin/models", "/v1/debug/kv"} <= paths.keys()

        open_paths = {
            path
            for path, methods in (paths | {"/": ["get"], "/openapi.json": ["get"]}).items()
            for method in methods
            if (await client.send(method, re.sub("{.*}", "x", path))).status != 401
        }

    assert open_paths == {"/", "/health"}


async def test_keys_share_no_cached_prompt_and_no_session(gateway):
    one, two = {"x-api-key": "one"}, {"x-api-key": "two"}
    async with gateway(api_key=["one", "two"]) as client:

        async def cached(key, **fields):
            asked = {"prompt": "A private matter. " * 8, "max_tokens": 1, **fields}
            reply = await client.complete(key | {"X-Session-Id": "same"}, **asked)
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        async def delete_session(key):
            return (await client.send("DELETE", "/v1/sessions/same", headers=key)).status

        assert await cached(one) == 0 < await cached(one)
        assert await cached(one, cache_salt="own") == 0
        assert await delete_session(two) == 404
        assert await cached(two) == 0 == await cached(two, cache_salt="own")
        assert [await delete_session(key) for key in (two, two, one)] == [200, 404, 200]
