"""How fast a workload could run if reading and multiplying the weights were all that it took."""

import ctypes
import functools
import platform
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx

from despina.kernels import compiler, library, schema
from despina.kernels.panels import WeightFormat
from despina.machine import available_cpus
from despina.runners.memory import reserve
from despina.runners.stored import attributes, read_graph


@dataclass(frozen=True)
class Machine:
    bytes_per_second: float
    products_per_second: float

    @classmethod
    def measure(cls) -> "Machine":
        threads, build = available_cpus(), library.INSTRUCTION_SETS[library.chosen_isa()]
        read, multiply = (_probes()[f"{name}_{build}"] for name in ("read_bytes", "multiply_bytes"))
        read.restype = multiply.restype = ctypes.c_int64
        buffer = reserve(2**30)  # Far larger than any cache.
        buffer.fill(1)
        parts = [
            (ctypes.c_void_p(part.ctypes.data), ctypes.c_int64(part.nbytes - 64))
            for part in np.array_split(buffer, threads)
        ]
        return cls(
            _best_rate(read, parts), _best_rate(multiply, [(ctypes.c_int64(2**22),)] * threads)
        )


@dataclass(frozen=True)
class _Matrix:
    num_weights: int
    #: With its scales. A column of 8 bits that was rotated has only one.
    bits_per_weight: float
    #: The share of it that a token uses, which is under 1 for experts.
    share: float = 1
    is_head: bool = False


class Limit:
    """Attention and recurrent state cost nothing here, so a long context cannot come close."""

    def __init__(self, graph: Path, machine: Machine) -> None:
        self._matrices = list(_matrices(read_graph(graph).graph))
        self._machine = machine

    def seconds(self, num_tokens: int, num_outputs: int) -> float:
        """For one step."""
        num_bytes = products = 0.0
        for matrix in self._matrices:
            rows = num_outputs if matrix.is_head else num_tokens
            used = 1 - (1 - matrix.share) ** rows
            num_bytes += used * matrix.num_weights * matrix.bits_per_weight / 8
            products += rows * matrix.share * matrix.num_weights
        machine = self._machine
        return max(num_bytes / machine.bytes_per_second, products / machine.products_per_second)


def _matrices(graph: onnx.GraphProto) -> Iterator[_Matrix]:
    matmuls = [node for node in graph.node if node.op_type in schema.QUANTIZED_MATMULS]
    for node in matmuls:
        sizes = attributes(node)
        bits = _bits_per_weight(sizes, "", any(node.input[3:4]))
        yield _Matrix(sizes["N"] * sizes["K"], bits, is_head=node is matmuls[-1])
    routers = (attributes(node) for node in graph.node if node.op_type == schema.ROUTER)
    mixtures = (node for node in graph.node if node.op_type == schema.EXPERTS)
    for routing, node in zip(routers, mixtures, strict=True):
        sizes, share = attributes(node), routing["top_k"] / routing["num_experts"]
        for index, name in enumerate(("up", "down")):
            bits = _bits_per_weight(sizes, f"{name}_", any(node.input[9 + index :: 2]))
            is_gated = name == "up" and sizes["activation"].endswith(b"_gate")
            num_weights = sizes["num_experts"] * sizes["width"] * sizes["inner_width"]
            yield _Matrix(num_weights * (1 + is_gated), bits, share)


def _bits_per_weight(keys: dict, prefix: str, has_zero_points: bool) -> float:
    if described := keys.get(f"{prefix}format"):
        return WeightFormat.from_json(described).bits_per_weight
    form = WeightFormat(keys[f"{prefix}bits"], keys[f"{prefix}block_size"], has_zero_points)
    is_rotated = (form.bits, form.block_size) == (8, schema.HADAMARD_SIZE)
    return form.bits if is_rotated else form.bits_per_weight


@functools.cache
def _probes() -> ctypes.CDLL:
    with TemporaryDirectory() as folder:
        built, source = Path(folder, "limits.so"), Path(__file__).with_suffix(".simd.c")
        compiler.build(built, [source], compiler.system_compiler(), platform.machine())
        return ctypes.CDLL(str(built))


def _best_rate(probe: Callable[..., int], arguments: list[tuple]) -> float:
    """One thread for each set of arguments. Noise only ever slows them, so the best run counts."""
    rates = []
    with ThreadPoolExecutor(len(arguments)) as pool:
        for _ in range(15):
            began_at = time.perf_counter()
            done = sum(pool.map(lambda each: probe(*each), arguments))
            rates.append(done / (time.perf_counter() - began_at))
    return max(rates)
