import os
import resource
import stat

import numpy as np
import pytest

from despina.serving.kv_offload.store import DiskStore

SIZE = 1000


def data(seed):
    return np.random.default_rng(seed).integers(256, size=SIZE, dtype=np.uint8)


def entries(store):
    return sorted(path.stem for path in store.folder.glob("*.kv"))


def test_entries_are_private_and_outlive_the_process(tmp_path):
    DiskStore(tmp_path / "new", 10**6).write("a", data(0), 1)
    store = DiskStore(tmp_path / "new", 10**6)
    assert "a" in store and "b" not in store
    np.testing.assert_array_equal(store.read("a", SIZE), data(0))
    for path in (tmp_path / "new", *(tmp_path / "new").rglob("*")):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path


def test_those_that_share_a_folder_share_its_bound_and_the_oldest_go_first(tmp_path):
    (tmp_path / "notes.kv").write_text("the user's own")
    stores = [DiskStore(tmp_path, 10 * SIZE + 100) for _ in range(2)]
    for time in range(30):
        stores[time % 2].write(f"{time:02}", data(time), time)
        stores[0].touch("00", time + 1)
        assert len(entries(stores[0])) <= 10
    assert entries(stores[0])[:1] + entries(stores[0])[-2:] == ["00", "28", "29"]
    assert entries(DiskStore(tmp_path, 3 * SIZE)) == ["00", "29"]
    assert (tmp_path / "notes.kv").exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b"\1" + path.read_bytes()[1:]),
        lambda path: os.truncate(path, SIZE // 2),
        lambda path: path.with_stem("b").replace(path),
        lambda path: path.unlink(),
    ],
    ids=["a byte", "cut short", "another's", "gone"],
)
def test_a_damaged_entry_is_forgotten_and_can_be_written_again(tmp_path, damage):
    store = DiskStore(tmp_path, 10**6)
    store.write("a", data(0), 1)
    store.write("b", data(1), 1)
    damage(store.folder / "a.kv")
    with pytest.raises(OSError, match=r"a\.kv"):
        store.read("a", SIZE)
    assert "a" not in store
    store.write("a", data(0), 2)
    np.testing.assert_array_equal(store.read("a", SIZE), data(0))


def test_what_a_killed_writer_left_is_cleared_away(tmp_path):
    folder = DiskStore(tmp_path, 10**6).folder
    (folder / "partial").write_bytes(b"half")
    (folder / "usage").write_bytes(b"")
    DiskStore(tmp_path, 10**6)
    assert sorted(path.name for path in folder.iterdir() if path.name != "lock") == ["usage"]


def test_a_write_that_the_disk_cuts_short_leaves_nothing(tmp_path):
    store = DiskStore(tmp_path, 10**6)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            store.write("a", data(0), 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "a" not in store
    assert not entries(store) and not (store.folder / "partial").exists()


def test_a_link_in_the_folders_place_is_refused(tmp_path):
    (tmp_path / f"despina-kv-{os.geteuid()}").symlink_to(tmp_path)
    with pytest.raises(OSError, match="is a link"):
        DiskStore(tmp_path, 10**6)
