import sqlite3
from contextlib import closing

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


async def test_a_program_that_reads_the_file_holds_up_nothing(tmp_path, monkeypatch):
    # A write that had to wait would now fail.
    monkeypatch.setattr(ResponseStore._transact, "__defaults__", (0,))
    store = ResponseStore(path := tmp_path / "responses.db", 9, 99)
    await store.put("a", ENTRY)
    with closing(sqlite3.connect(path)) as reader:
        reader.execute("BEGIN")
        assert reader.execute("SELECT id FROM bodies").fetchall() == [("a",)]
        assert await store.put("b", ENTRY) and await store.delete("a")
        assert await kept(store) == ["b"]
        assert await kept(ResponseStore(path, 9, 99)) == ["b"]


async def test_a_deleted_response_is_in_no_file_and_every_file_is_private(tmp_path):
    store = ResponseStore(tmp_path / "responses.db", 9, 99)
    await store.put("a", Stored(b"my secret", b""))
    assert {each.stat().st_mode & 0o777 for each in tmp_path.iterdir()} == {0o600}
    await store.delete("a")
    assert not any(b"my secret" in each.read_bytes() for each in tmp_path.iterdir())


async def test_a_response_opens_for_its_own_key_and_an_older_one_for_any(gateway, tmp_path):
    path, body = tmp_path / "responses.db", {"input": "Hi", "max_output_tokens": 1}
    async with gateway(response_store=path) as keyless:
        older = (await (await keyless.send("POST", "/v1/responses", json=body)).json())["id"]
    async with gateway(response_store=path, api_key=["one", "two"]) as client:

        async def send(key, method, path="", **fields):
            options = {"json": fields or None, "headers": {"x-api-key": key}}
            return await client.send(method, f"/v1/responses{path}", **options)

        async def statuses(key, stored):
            reference = {"type": "item_reference", "id": stored["output"][0]["id"]}
            replies = [
                await send(key, "GET", f"/{stored['id']}"),
                await send(key, "POST", **body, previous_response_id=stored["id"]),
                await send(key, "POST", input=[reference], max_output_tokens=1),
                await send(key, "DELETE", f"/{stored['id']}"),
            ]
            return {reply.status for reply in replies}

        stored = await (await send("one", "POST", **body)).json()
        assert await statuses("two", stored) == {404}
        assert await statuses("one", stored) == {200}
        assert await statuses("two", await (await send("one", "GET", f"/{older}")).json()) == {200}


def test_a_file_that_is_not_ours_is_refused_and_left_whole(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("Not a database. " * 20)
    sqlite3.connect(other := tmp_path / "other.db").executescript("CREATE TABLE mine (x)")
    for path in (notes, other):
        before = path.read_bytes()
        with pytest.raises(SetupError, match="--response-store"):
            ResponseStore(path, 9, 99)
        assert path.read_bytes() == before
