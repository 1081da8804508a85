import sqlite3

import pytest

from despina.errors import SetupError
from despina_gateway.api.responses.store import ResponseStore, Stored

ENTRY = Stored(b"12345", b"67890")


async def kept(store):
    return [name for name in "abc" if await store.get(name)]


async def test_the_least_recently_used_goes_when_either_bound_is_passed():
    for store in (ResponseStore(None, 2, 1000), ResponseStore(None, 1000, 29)):
        await store.put("a", ENTRY)
        await store.put("b", ENTRY)
        await store.get("a")
        await store.put("c", ENTRY)
        assert await kept(store) == ["a", "c"]


async def test_what_can_never_fit_evicts_nothing():
    store = ResponseStore(None, 2, 10)
    assert await store.put("a", ENTRY)
    assert not await store.put("b", Stored(b"x" * 11, b""))
    assert await kept(store) == ["a"]
    assert not await ResponseStore(None, 0, 10).put("a", ENTRY)


async def test_deleting_makes_room():
    store = ResponseStore(None, 9, 20)
    await store.put("a", ENTRY)
    await store.put("b", ENTRY)
    assert await store.delete("b")
    assert not await store.delete("b")
    await store.put("c", ENTRY)
    assert await kept(store) == ["a", "c"]


async def test_gateways_share_a_private_file_that_outlives_them(gateway, tmp_path):
    path, body = tmp_path / "new folder/responses.db", {"input": "Hi", "max_output_tokens": 2}
    async with gateway(response_store=path) as first, gateway(response_store=path) as second:
        stored = await (await first.send("POST", "/v1/responses", json=body)).json()
        assert await second.get(f"/v1/responses/{stored['id']}") == stored
    async with gateway(response_store=path) as later:
        body["previous_response_id"] = stored["id"]
        following = await (await later.send("POST", "/v1/responses", json=body)).json()
    assert following["usage"]["input_tokens"] > stored["usage"]["input_tokens"]
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_file_that_is_not_ours_is_refused_and_left_whole(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("Not a database. " * 20)
    sqlite3.connect(other := tmp_path / "other.db").executescript("CREATE TABLE mine (x)")
    for path in (notes, other):
        before = path.read_bytes()
        with pytest.raises(SetupError, match="--response-store"):
            ResponseStore(path, 9, 99)
        assert path.read_bytes() == before
