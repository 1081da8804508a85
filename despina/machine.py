"""What this process may use of its machine: CPUs, memory, open files and a cache folder."""

import ctypes
import gc
import os
import re
import resource
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

_ROOT = Path("/")
#: Some containers allow a billion, which would be no limit on a gateway's connections.
_MOST_OPEN_FILES = 2**16
#: About the least that Triton, a decoder and the gateway take, besides weights and KV.
PROGRAMS_BYTES = 300 * 10**6


@dataclass(frozen=True)
class Topology:
    """The CPUs that this process may use."""

    #: By NUMA node. A core's hyperthreads are adjacent.
    nodes: list[list[int]]
    #: Each CPU's physical core, as the number of that core's first CPU.
    core_of: dict[int, int]
    #: How many of them the cgroup's quota lets it keep busy.
    num_usable: int

    @classmethod
    def read(cls, allowed: set[int] | None = None, root: Path = _ROOT) -> "Topology":
        cpus, system = allowed or os.sched_getaffinity(0), root / "sys/devices/system"
        siblings = "cpu/cpu{}/topology/thread_siblings_list"
        core_of = {cpu: min(_read_cpus(system / siblings.format(cpu)) or {cpu}) for cpu in cpus}
        listed = [_read_cpus(path) & cpus for path in system.glob("node/node[0-9]*/cpulist")]
        # A kernel without NUMA support lists no nodes.
        nodes = list(filter(None, listed)) or [cpus]
        ordered = sorted(sorted(node, key=lambda cpu: (core_of[cpu], cpu)) for node in nodes)
        # A quota of 2.5 counts as 2, because threads that outrun it are all paused together.
        return cls(ordered, core_of, max(1, int(min([len(cpus), *_cpu_quotas(root)]))))

    def count_cores(self, cpus: Iterable[int]) -> int:
        return len({self.core_of[cpu] for cpu in cpus})

    def divide(self, count: int, by_node: bool) -> list[list[int]]:
        """Equal shares of the CPUs. `by_node` first deals the shares to the nodes in turn."""
        nodes = self.nodes if by_node else [[cpu for node in self.nodes for cpu in node]]
        shares = []
        for share in range(count):
            place, number = divmod(share, len(nodes))
            width = len(nodes[number]) // len(range(number, count, len(nodes)))
            shares.append(nodes[number][place * width : (place + 1) * width])
        return shares


def available_cpus(root: Path = _ROOT) -> int:
    """The physical cores that CPU affinity and the cgroup quota let this process keep busy.

    Hyperthreads do not count: they share their core's multipliers and its way to memory.
    """
    topology = Topology.read(root=root)
    return min(topology.num_usable, topology.count_cores(topology.core_of))


def parse_cpus(text: str) -> set[int]:
    """A list as Linux writes one: `0-3,8`."""
    cpus: set[int] = set()
    for part in text.split(",") if text else []:
        bounds = re.fullmatch(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*", part)
        span = range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1) if bounds else None
        if not span:
            raise ValueError("write CPUs as numbers and rising ranges, such as 0-3,8")
        cpus.update(span)
    return cpus


def spell_cpus(cpus: Iterable[int]) -> str:
    return ",".join(map(str, sorted(cpus)))


def bind_to_cpus(cpus: set[int]) -> None:
    """Affinity belongs to a thread, and is passed on only to those that it starts later."""
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cpus)


def memory_limit(root: Path = _ROOT) -> int:
    """The smallest of physical memory, the cgroup limit and `ulimit`, in bytes."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [
        limit
        for folder in _cgroup_folders("memory", root)
        for name in ("memory.max", "memory.limit_in_bytes")
        for limit in _read_limits(folder / name)
    ]
    return min([physical, process_memory_limit() or physical, *limits])


def available_memory() -> int:
    """What the system could give without swapping, in bytes. Mapped files count as available."""
    found = re.search(r"^MemAvailable: +(\d+) kB", _read(_ROOT / "proc/meminfo"), re.MULTILINE)
    return int(found[1]) * 1024 if found else memory_limit()


def process_memory_limit() -> int | None:
    """What `ulimit -v` and `ulimit -d` allow each process, if either is set."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min((limit for limit in limits if limit != resource.RLIM_INFINITY), default=None)


def release_free_memory() -> None:
    """glibc keeps what has been freed, unless it is asked to give it back."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def starting_up() -> Iterator[None]:
    """Nearly all that imports and loads make is kept, so looking for garbage only slows them."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def raise_open_file_limit() -> int:
    """Each connection is an open file, and the usual soft limit is 1,024. Children inherit this."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(hard, _MOST_OPEN_FILES))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return soft


def held_bytes(weights_bytes: int, evictable_bytes: int, memory: int | None = None) -> int:
    """What a model's weights count as in memory.

    Experts that do not fit are cached as room allows. They count as half of what the rest leaves.
    """
    room, fixed = (memory or memory_limit()) - PROGRAMS_BYTES, weights_bytes - evictable_bytes
    return (fixed + room) // 2 if fixed <= room < weights_bytes else weights_bytes


def default_kv_bytes(weights_bytes: int, memory: int | None = None) -> int:
    """The budget that all of a machine's decoders divide, unless the user gives one.

    It is half of what the weights and the programs leave, within bounds that suit any model.
    """
    memory = memory or memory_limit()
    return max(min((memory - weights_bytes - PROGRAMS_BYTES) // 2, memory // 4), memory // 32)


def cache_dir() -> Path:
    """Where converted models are kept. It may not exist yet."""
    if chosen := os.environ.get("DESPINA_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    caches = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (caches if caches.is_absolute() else Path.home() / ".cache") / "despina"


def cache_folder(name: str) -> Path:
    """A folder of the cache that other users cannot enter, since a model may be private."""
    folder = cache_dir() / name
    with suppress(OSError):  # Whoever writes there meets the same error, and explains it.
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if folder.stat().st_mode & 0o007:  # Its owner may open it to a group.
            folder.chmod(0o700)
    return folder


def _cpu_quotas(root: Path) -> Iterator[float]:
    for folder in _cgroup_folders("cpu", root):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match [limit for name in names for limit in _read_limits(folder / name)]:
            case [quota, period]:
                yield quota / period


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup and its ancestors, any of which may set a limit.

    A container often sees its own cgroup mounted as the root, so some of them do not exist.
    """
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        is_version_2 = not controllers
        if is_version_2 or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("" if is_version_2 else controller)
            own = Path(path.lstrip("/"))
            yield from (mount / group for group in (own, *own.parents))


def _read_cpus(path: Path) -> set[int]:
    return parse_cpus(_read(path).strip())


def _read_limits(path: Path) -> list[int]:
    """A control file's numbers, less `max` and `-1`, which both mean no limit."""
    return [int(word) for word in _read(path).split() if word.isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="surrogateescape")
    except OSError:
        return ""
