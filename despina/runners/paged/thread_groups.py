"""Tensor and expert parallelism: groups of pinned threads, each near its own part of the weights.

Threads divide a matrix's columns and never a sum, so this changes no bit. kernels/src/threads.h
has the other half, which gives each group the columns or experts that are placed here.
"""

import ctypes
import mmap
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import chain, cycle, groupby, islice, pairwise, zip_longest

import numpy as np
import onnx
from numpy.typing import NDArray

from despina.errors import SetupError
from despina.kernels import library, schema
from despina.machine import Topology
from despina.runners.stored import attributes
from despina.settings import DecoderSettings

#: Each part on huge pages is a mapping of its own, and Linux allows a process 65,530.
_MOST_HUGE_PARTS = 8192

#: A physical core's CPUs.
_Core = list[int]


class _KernelGroups(ctypes.Structure):
    """`ThreadGroups` in kernels/src/threads.h."""

    _fields_ = (
        ("count", ctypes.c_int32),
        ("has_whole_experts", ctypes.c_int32),
        ("num_cpus", ctypes.c_int32),
        ("group_of_cpu", ctypes.c_char_p),
    )


class ThreadGroups:
    def __init__(self, settings: DecoderSettings, topology: Topology | None = None) -> None:
        topology = topology or Topology.read()
        size = settings.tensor_parallel_size
        self._has_whole_experts = settings.enable_expert_parallel
        cores = _divide_cores(topology, size)
        #: A list for each group.
        self.cpus = [list(chain(*group)) for group in cores]
        #: Each thread's core. The groups take turns, and the first is the calling thread's.
        self._seats = [core for turn in zip_longest(*cores) for core in turn if core]
        self.threads = settings.threads or min(topology.num_usable, len(self._seats))
        if not all(cores) or self.threads < size:
            raise SetupError(
                f"--tensor-parallel-size {size} needs a core and a thread for each group, but "
                f"there are {len(self._seats)} cores and {self.threads} threads. Lower it."
            )
        group_of_cpu = bytearray(max(topology.core_of) + 1)
        for group, cpus in enumerate(self.cpus):
            for cpu in cpus:
                group_of_cpu[cpu] = group
        self._for_kernels = _KernelGroups(
            size, self._has_whole_experts, len(group_of_cpu), bytes(group_of_cpu)
        )

    def check_model(self, graph: onnx.GraphProto) -> None:
        """Refuses a stored graph that has nothing to place."""
        op_types = {node.op_type for node in graph.node}
        if self._is_divided and op_types.isdisjoint(schema.QUANTIZED_MATMULS):
            raise SetupError(
                "--tensor-parallel-size divides quantised weights, and this model's are floats. "
                "Add --quantization int8, or use --threads alone."
            )
        if self._has_whole_experts and not (self._is_divided and schema.EXPERTS in op_types):
            raise SetupError(
                "--enable-expert-parallel needs a mixture of experts and a --tensor-parallel-size "
                "of 2 or more. Leave it out."
            )

    def pinned_cores(self) -> list[_Core]:
        """Where each thread but the calling one is pinned. Those of a lone group are not."""
        return list(islice(cycle(self._seats), 1, self.threads)) if self._is_divided else []

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around a session's run, in which the calling thread is one of the first group."""
        if not self._is_divided:
            yield
            return
        with _pinned(self._seats[0]):
            library.load().despina_set_groups(ctypes.byref(self._for_kernels))
            try:
                yield
            finally:
                library.load().despina_set_groups(None)

    def place(self, graph: onnx.GraphProto, packed: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """The packed weights of a fused graph, with each group's parts in its node's memory."""
        if not self._is_divided:
            return packed
        parts = self.divide_weights(graph, len(packed))
        placed = _untouched_memory(len(packed), list(chain(*parts)))

        def copy(cpus: list[int], own_parts: list[slice]) -> None:
            with _pinned(cpus):  # Linux takes a page from the node that first writes to it.
                for part in own_parts:
                    placed[part] = packed[part]

        with ThreadPoolExecutor(len(parts)) as pool:
            list(pool.map(copy, self.cpus, parts))
        return placed

    def divide_weights(self, graph: onnx.GraphProto, num_bytes: int) -> list[list[slice]]:
        """Each group's bytes: whole experts, or its run of each matrix's panels to within one."""
        experts_at = {
            offset: described.get("num_experts", 0)
            for described in map(attributes, graph.node)
            for name, offset in described.items()
            if name.endswith(".offset")
        }
        size = len(self.cpus)
        parts: list[list[slice]] = [[] for _ in range(size)]
        for start, end in pairwise([*sorted(experts_at), num_bytes]):
            experts = _cut(start, end, experts_at[start] or 1)
            if experts_at[start] and self._has_whole_experts:
                matrices = [[experts[first] for first in _cut(0, experts_at[start], size)]]
            else:
                matrices = [_cut(*matrix, size) for matrix in pairwise(experts)]
            for bounds in matrices:
                for own_parts, part in zip(parts, pairwise(bounds), strict=True):
                    own_parts.append(slice(*part))
        return parts

    @property
    def _is_divided(self) -> bool:
        return len(self.cpus) > 1


def _divide_cores(topology: Topology, size: int) -> list[list[_Core]]:
    """A group has whole nodes, or a part of one."""
    nodes = [
        [list(core) for _, core in groupby(cpus, topology.core_of.get)] for cpus in topology.nodes
    ]
    if size <= len(nodes):
        return [list(chain(*nodes[a:b])) for a, b in pairwise(_cut(0, len(nodes), size))]
    counts = (b - a for a, b in pairwise(_cut(0, size, len(nodes))))
    return [
        cores[a:b]
        for cores, count in zip(nodes, counts, strict=True)
        for a, b in pairwise(_cut(0, len(cores), count))
    ]


def _cut(start: int, end: int, count: int) -> list[int]:
    """The bounds of `count` even parts."""
    return [start + (end - start) * part // count for part in range(count + 1)]


@contextmanager
def _pinned(cpus: list[int]) -> Iterator[None]:
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _untouched_memory(num_bytes: int, parts: list[slice]) -> NDArray[np.uint8]:
    """A huge page lies on one node, so it may be used only within a part."""
    memory = mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        for part in sorted(parts, key=lambda part: part.start - part.stop)[:_MOST_HUGE_PARTS]:
            first, end = part.start // mmap.PAGESIZE + 1, part.stop // mmap.PAGESIZE
            if first < end:
                size = (end - first) * mmap.PAGESIZE
                memory.madvise(mmap.MADV_HUGEPAGE, first * mmap.PAGESIZE, size)
    return np.frombuffer(memory, np.uint8)
