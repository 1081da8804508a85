"""How fast a workload could run if it took only the reading and multiplying of weights and KV."""

import ctypes
import functools
import math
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
    #: Attention multiplies these.
    int16_products_per_second: float

    @classmethod
    def measure(cls) -> "Machine":
        threads, build = available_cpus(), library.INSTRUCTION_SETS[library.chosen_isa()]
        names = ("read_bytes", "multiply_bytes", "multiply_shorts")
        build = library.WITHOUT_AMX.get(build, build)
        read, *multiply = (_probes()[f"{name}_{build}"] for name in names)
        buffer = reserve(2**30)  # Far larger than any cache.
        buffer.fill(1)
        parts = [
            (ctypes.c_void_p(part.ctypes.data), ctypes.c_int64(part.nbytes - 64))
            for part in np.array_split(buffer, threads)
        ]
        repeats = [(ctypes.c_int64(2**22),)] * threads
        return cls(_best_rate(read, parts), *(_best_rate(each, repeats) for each in multiply))


@dataclass(frozen=True)
class _Matrix:
    num_weights: int
    #: With its scales. A column of 8 bits that was rotated has only one.
    bits_per_weight: float
    #: The share of it that a token uses, which is under 1 for experts.
    share: float = 1
    is_head: bool = False


@dataclass(frozen=True)
class _Attention:
    #: For each token that a token sees.
    products: int
    #: For each token, in float16.
    num_bytes: int
    window: float


class Limit:
    """Softmax, recurrent state and the scales of blocks cost nothing here. AMX is not counted."""

    def __init__(self, graph: Path, machine: Machine) -> None:
        stored = read_graph(graph).graph
        self._matrices, self._attentions = list(_matrices(stored)), list(_attentions(stored))
        self._machine = machine

    def seconds(self, num_tokens: int, streams: int, context: float = 0) -> float:
        """For one step, of tokens that follow `context` others in each stream."""
        num_bytes = products = int16_products = 0.0
        for matrix in self._matrices:
            rows = streams if matrix.is_head else num_tokens
            used = 1 - (1 - matrix.share) ** rows
            num_bytes += used * matrix.num_weights * matrix.bits_per_weight / 8
            products += rows * matrix.share * matrix.num_weights
        seen = context + 1 + np.arange(num_tokens // streams)
        for layer in self._attentions:
            num_bytes += streams * min(context, layer.window) * layer.num_bytes
            int16_products += streams * float(seen.clip(max=layer.window).sum()) * layer.products
        machine = self._machine
        multiplying = products / machine.products_per_second
        multiplying += int16_products / machine.int16_products_per_second
        return max(num_bytes / machine.bytes_per_second, multiplying)


def _attentions(graph: onnx.GraphProto) -> Iterator[_Attention]:
    for sizes in (
        attributes(node) for node in graph.node if node.op_type == schema.PAGED_ATTENTION
    ):
        key, latent = sizes["head_size"], sizes.get("latent_size", 0)
        value = latent or key  # A latent is stored once, and multiplied twice.
        yield _Attention(
            sizes["num_heads"] * (key + latent + value),
            sizes["num_kv_heads"] * (key + value) * 2,
            sizes["window"] or math.inf,
        )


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
    probe.restype = ctypes.c_int64
    rates = []
    with ThreadPoolExecutor(len(arguments)) as pool:
        for _ in range(60):
            began_at = time.perf_counter()
            done = sum(pool.map(lambda each: probe(*each), arguments))
            rates.append(done / (time.perf_counter() - began_at))
    return max(rates)
