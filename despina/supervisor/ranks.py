"""Divides a machine's CPUs and a model's KV budget among data-parallel ranks."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pydantic import ByteSize

from despina.convert.templates import read_config, write_model
from despina.errors import UsageError, quoted
from despina.machine import available_cpus, default_kv_bytes
from despina.protocol.tensors import rank_name
from despina.settings import DecoderSettings, parse_cpus
from despina.supervisor.deployment import ModelSpec
from despina.supervisor.settings import Scaling


@dataclass(frozen=True)
class Topology:
    """The CPUs that this process may use, by NUMA node. A core's hyperthreads are adjacent."""

    nodes: list[list[int]]
    #: How many of them the cgroup's quota lets it keep busy.
    num_usable: int

    @classmethod
    def read(cls, allowed: set[int], system: Path = Path("/sys/devices/system")) -> "Topology":
        def core(cpu: int) -> tuple[int, int]:
            siblings = _read_cpus(system / f"cpu/cpu{cpu}/topology/thread_siblings_list")
            return min(siblings, default=cpu), cpu

        nodes = [_read_cpus(path) & allowed for path in system.glob("node/node[0-9]*/cpulist")]
        # A kernel without NUMA support lists no nodes.
        ordered = sorted(sorted(node, key=core) for node in list(filter(None, nodes)) or [allowed])
        return cls(ordered, min(available_cpus(), len(allowed)))


def rank_settings(
    decoder: DecoderSettings,
    scaling: Scaling,
    topology: Topology | None = None,
    weights_bytes: int = 0,
) -> list[DecoderSettings]:
    """The settings of each rank of a model. A lone, unbound decoder keeps its own."""
    allowed = os.sched_getaffinity(0)
    chosen = parse_cpus(decoder.cpus or "") or allowed
    if not chosen <= allowed:
        raise UsageError(f"--cpus is {decoder.cpus}, but Despina may use only {_spell(allowed)}.")
    if not scaling.binds_ranks:
        return [decoder]
    size, topology = scaling.data_parallel_size, topology or Topology.read(chosen)
    shares = _share_cpus(topology, scaling)
    most_threads = min(topology.num_usable // size, *map(len, shares))
    if most_threads < (decoder.threads or 1):
        raise UsageError(
            f"Each of {size} ranks needs a CPU for each of its threads ({decoder.threads or 1}), "
            f"but can have only {most_threads}. Lower --data-parallel-size or --threads."
        )
    budget = decoder.kv_cache_memory_bytes or default_kv_bytes(weights_bytes)
    shared = {
        "threads": decoder.threads or most_threads,
        "kv_cache_memory_bytes": ByteSize(max(1, budget // size)),
    }
    return [decoder.model_copy(update={**shared, "cpus": _spell(share)}) for share in shares]


def check_ranks(models: list[ModelSpec], scaling: Scaling) -> None:
    """Refuses now what would fail after the conversion."""
    owners = {model.triton_name: model.id for model in models}
    for model in models:
        for rank in range(1, len(rank_settings(model.decoder, scaling))):
            if (name := rank_name(model.id, rank)) in owners:
                raise UsageError(
                    f"{quoted(owners[name])} and a rank of {quoted(model.id)} would both be {name} "
                    "in Triton. Give one of them another id."
                )


def stamp_rank(first: Path, name: str, settings: DecoderSettings) -> None:
    """Lays another decoder beside the one whose version folder is `first`, with the same files."""
    stored = {key: each.string_value for key, each in read_config(first.parent).parameters.items()}
    folder = write_model(first.parent.with_name(name), "decoder", stored | settings.as_parameters())
    for file in first.iterdir():
        if not (folder / file.name).exists():
            (folder / file.name).symlink_to(file)


def _share_cpus(topology: Topology, scaling: Scaling) -> list[list[int]]:
    """Ranks are dealt to the nodes in turn, and those of one node divide its CPUs."""
    size, nodes = scaling.data_parallel_size, topology.nodes
    if not scaling.numa_bind:
        nodes = [[cpu for node in nodes for cpu in node]]
    shares = []
    for rank in range(size):
        place, number = divmod(rank, len(nodes))
        width = len(nodes[number]) // len(range(number, size, len(nodes)))
        shares.append(nodes[number][place * width : (place + 1) * width])
    return shares


def _spell(cpus: Iterable[int]) -> str:
    return ",".join(map(str, sorted(cpus)))


def _read_cpus(path: Path) -> set[int]:
    try:
        return parse_cpus(path.read_text(encoding="ascii").strip())
    except OSError:
        return set()
