from despina_gateway.api.responses.store import ResponseStore, Stored

ENTRY = Stored(b"12345", b"67890")


def kept(store):
    return [name for name in "abc" if store.get(name)]


def test_the_least_recently_used_goes_when_either_bound_is_passed():
    for store in (ResponseStore(2, 1000), ResponseStore(1000, 29)):
        store.put("a", ENTRY)
        store.put("b", ENTRY)
        store.get("a")
        store.put("c", ENTRY)
        assert kept(store) == ["a", "c"]


def test_what_can_never_fit_evicts_nothing():
    store = ResponseStore(2, 10)
    assert store.put("a", ENTRY)
    assert not store.put("b", Stored(b"x" * 11, b""))
    assert kept(store) == ["a"]
    assert not ResponseStore(0, 10).put("a", ENTRY)


def test_deleting_makes_room():
    store = ResponseStore(9, 20)
    store.put("a", ENTRY)
    store.put("b", ENTRY)
    assert store.delete("b")
    assert not store.delete("b")
    store.put("c", ENTRY)
    assert kept(store) == ["a", "c"]
