import os
from pathlib import Path

import pytest

from despina import machine
from tests.support.topology import LAPTOP, TWO_SOCKETS, made_up_topology

GIB = 2**30


def root_with(path, cgroups, files):
    for name, text in {"proc/self/cgroup": cgroups, **files}.items():
        file = path / (name if name.startswith("proc") else f"sys/fs/cgroup/{name}")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text + "\n")
    return path


@pytest.mark.parametrize(
    ("cgroups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/box", {"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        (
            "3:cpu,cpuacct:/docker/1",
            {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_cpus_follow_the_quota(tmp_path, monkeypatch, cgroups, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert machine.available_cpus(root_with(tmp_path, cgroups, files)) == expected


@pytest.mark.parametrize(
    ("described", "allowed", "quota", "expected"),
    [
        (TWO_SOCKETS, "0-15", "max", 8),
        (TWO_SOCKETS, "0-15", "300000", 3),
        (TWO_SOCKETS, "0-15", "1200000", 8),
        (TWO_SOCKETS, "0,1,8,9", "max", 2),
        (TWO_SOCKETS, "8-11", "max", 4),
        (LAPTOP, "0-7", "max", 6),
    ],
)
def test_hyperthreads_do_not_count(tmp_path, monkeypatch, described, allowed, quota, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: machine.parse_cpus(allowed))
    made_up_topology(tmp_path, *described)
    root = root_with(tmp_path, "0::/", {"cpu.max": f"{quota} 100000"})
    assert machine.available_cpus(root) == expected


@pytest.mark.parametrize(
    ("cgroups", "files"),
    [
        ("0::/a/b", {"a/memory.max": str(GIB), "a/b/memory.max": "max"}),
        ("5:memory:/docker/1", {"memory/memory.limit_in_bytes": str(GIB)}),
    ],
)
def test_memory_follows_the_limit(tmp_path, cgroups, files):
    assert machine.memory_limit(root_with(tmp_path, cgroups, files)) == GIB


def test_without_a_limit_memory_is_the_machines(tmp_path):
    total_kib = int(Path("/proc/meminfo").read_text().split()[1])
    unlimited = {"memory/memory.limit_in_bytes": "9223372036854771712"}
    assert machine.memory_limit(tmp_path) == pytest.approx(total_kib * 1024, rel=0.01)
    assert machine.memory_limit(root_with(tmp_path, "5:memory:/", unlimited)) < 2**50


@pytest.mark.parametrize(
    ("ours", "xdg", "expected"),
    [
        ("/big", "/xdg", "/big"),
        ("", "/xdg", "/xdg/despina"),
        ("", "relative", "/home/someone/.cache/despina"),
    ],
)
def test_the_cache_folder(monkeypatch, ours, xdg, expected):
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setenv("DESPINA_CACHE_DIR", ours)
    monkeypatch.setenv("XDG_CACHE_HOME", xdg)
    assert machine.cache_dir() == Path(expected)


@pytest.mark.parametrize(("weights", "expected"), [(1, 6), (17.7, 3), (30, 0.75)])
def test_the_kv_budget_comes_from_what_the_weights_leave(monkeypatch, weights, expected):
    monkeypatch.setattr(machine, "memory_limit", lambda: 24 * 10**9)
    assert machine.default_kv_bytes(int(weights * 10**9)) == expected * 10**9


@pytest.mark.parametrize(("before", "after"), [(None, 0o700), (0o755, 0o700), (0o750, 0o750)])
def test_a_cache_folder_is_closed_to_all_but_a_chosen_group(tmp_path, monkeypatch, before, after):
    monkeypatch.setenv("DESPINA_CACHE_DIR", str(tmp_path))
    if before:
        (tmp_path / "packed").mkdir()
        (tmp_path / "packed").chmod(before)
    assert machine.cache_folder("packed").stat().st_mode & 0o777 == after
