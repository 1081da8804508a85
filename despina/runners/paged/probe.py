"""Computes tensors inside a graph, which may be unfinished, with as few of its nodes as it can."""

from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from despina.kernels import library, schema
from despina.kv_cache.spec import Group, Recurrent
from despina.machine import available_cpus
from despina.runners.memory import reserve
from despina.runners.paged.fusion import fuse_matmuls
from despina.runners.paged.pool import group_input, lay_out_pool
from despina.runners.paged.wiring import drop_unused_constants
from despina.runners.session import open_packed_session
from despina.runners.stored import attributes

_BLOCK_SIZE = 16

_Tensors = dict[str, NDArray[Any]]


class ProbeText(NamedTuple):
    """What a graph is run on: whole sequences, end to end."""

    sequences: Sequence[Sequence[int]]
    hidden_size: int


def probe(
    model: onnx.ModelProto,
    path: Path,
    text: ProbeText,
    wanted: Sequence[str],
    known: Container[str],
    read_known: Callable[[str], NDArray[Any]],
) -> _Tensors:
    """The `wanted` tensors, with a row for each token. It cuts `model` down to do so."""
    graph, isa, threads = model.graph, library.chosen_isa(), available_cpus()
    kv_sources = _keep_makers(graph, wanted, known)
    groups = lay_out_pool(
        graph.node,
        kv_dtype="float32",
        block_size=_BLOCK_SIZE,
        integer_math=False,
        isa=isa,
        threads=threads,
    )
    step = _step_inputs(text, groups)
    read = {name for node in graph.node for name in node.input}
    made = {name for node in graph.node for name in node.output}
    feeds = {name: read_known(name) for name in read - made if name in known}
    feeds |= {name: step[name] for name in read & step.keys()}
    graph.input.extend(
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(each.dtype), each.shape)
        for name, each in feeds.items()
    )
    graph.output.extend(map(helper.make_empty_tensor_value_info, [*wanted, *kv_sources]))
    drop_unused_constants(graph)
    feeds |= fuse_matmuls(graph, path, isa=isa, threads=threads)
    session = open_packed_session(model, path, threads)
    if kv_sources:  # Nothing else would make them write the pool before it is read.
        session.run(kv_sources, feeds)
    return dict(zip(wanted, session.run(wanted, feeds), strict=True))


def _keep_makers(graph: onnx.GraphProto, wanted: Sequence[str], known: Container[str]) -> list[str]:
    """Drops the nodes that are not needed. Returns those whose keys and values another reads."""
    needed, kv_sources = set(wanted), []
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if needed.isdisjoint(node.output):
            del graph.node[index]
            continue
        needed.update(name for name in node.input if name and name not in known)
        if source := attributes(node).get("kv_source"):
            kv_sources.append(source.decode())
            needed.add(source.decode())
    return kv_sources


def _step_inputs(text: ProbeText, groups: Sequence[Group]) -> _Tensors:
    sequences, hidden_size = text
    lengths = [len(sequence) for sequence in sequences]
    starts = np.cumsum([0, *lengths], dtype=np.int32)
    tables = np.arange(len(lengths) * -(-max(lengths) // _BLOCK_SIZE), dtype=np.int32)
    targets = np.full(starts[-1], -1, np.int32)
    targets[starts[1:] - 1] = 1 + np.arange(len(lengths))
    inputs: _Tensors = {
        schema.INPUT_IDS: np.concatenate(sequences, dtype=np.int64),
        schema.POSITIONS: np.concatenate([np.arange(length) for length in lengths]),
        schema.SEQUENCE_STARTS: starts,
        schema.EMBEDS_TOKENS: np.empty((0, 1), np.int64),
        schema.EMBEDS_ROWS: np.empty((0, hidden_size), np.float32),
        schema.STATE_SOURCES: np.zeros(len(lengths), np.int32),
        schema.STATE_TARGETS: targets,
    }
    for group, (spec, size) in enumerate(groups):
        count = 1 + len(lengths) if isinstance(spec, Recurrent) else len(tables)
        inputs[group_input(schema.KV_POOL, group)] = reserve(count * size).reshape(count, size)
        inputs[group_input(schema.BLOCK_TABLES, group)] = tables.reshape(len(lengths), -1)
    return inputs
