"""Runs one of our graphs that read whole texts. Rows lie end to end, with no padding."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from despina.embedding.runner import TokenizedInput
from despina.kernels import encoder_schema, library, schema
from despina.kv_cache.spec import Recurrent
from despina.machine import available_cpus
from despina.protocol.step import NO_BLOCK, Floats
from despina.runners.memory import Pages
from despina.runners.paged.fusion import fuse_matmuls
from despina.runners.paged.pool import declare_group_inputs, group_input, lay_out_pool
from despina.runners.session import open_packed_session
from despina.runners.stored import read_graph

_BLOCK_SIZE = 16
#: A row's recurrent state takes tens of megabytes, however short the row is.
_MAX_RECURRENT_ROWS = 8

_Feeds = dict[str, NDArray[Any]]


class PackedRunner:
    """A graph that was a decoder's gets a KV pool that lasts for one run."""

    def __init__(self, graph: Path, threads: int | None, is_quantized: bool) -> None:
        model = read_graph(graph)
        target = {"isa": library.chosen_isa(), "threads": threads or available_cpus()}
        self._groups = lay_out_pool(
            model.graph.node,
            kv_dtype="float16" if is_quantized else "float32",
            block_size=_BLOCK_SIZE,
            integer_math=False,
            **target,
        )
        declare_group_inputs(model.graph, self._groups)
        for node in model.graph.node:
            if node.op_type == encoder_schema.ATTENTION:
                node.attribute.extend(helper.make_attribute(*item) for item in target.items())
        self._weights = fuse_matmuls(model.graph, graph, **target)
        self._session = open_packed_session(model, graph, target["threads"])
        self._input_names = [each.name for each in self._session.get_inputs()]

    def batches(self, rows: Sequence[TokenizedInput], max_tokens: int) -> Iterator[list[int]]:
        has_state = any(isinstance(group.spec, Recurrent) for group in self._groups)
        max_rows = _MAX_RECURRENT_ROWS if has_state else math.inf
        batch: list[int] = []
        num_tokens = 0
        for index, row in enumerate(rows):
            if batch and (num_tokens + len(row) > max_tokens or len(batch) == max_rows):
                yield batch
                batch, num_tokens = [], 0
            batch.append(index)
            num_tokens += len(row)
        if batch:
            yield batch

    def run(self, rows: Sequence[TokenizedInput]) -> list[Floats]:
        starts = np.cumsum([0, *map(len, rows)], dtype=np.int32)
        types = chain.from_iterable(row.types or [0] * len(row) for row in rows)
        feeds: _Feeds = {
            schema.INPUT_IDS: np.fromiter(chain.from_iterable(row.ids for row in rows), np.int64),
            schema.POSITIONS: np.concatenate([np.arange(len(row)) for row in rows]),
            schema.SEQUENCE_STARTS: starts,
            encoder_schema.TOKEN_TYPES: np.fromiter(types, np.int64),
        }
        feeds |= self._weights | self._new_pools(starts)
        [hidden] = self._session.run(None, {name: feeds[name] for name in self._input_names})
        return np.split(hidden, starts[1:-1])

    def _new_pools(self, starts: NDArray[np.int32]) -> _Feeds:
        feeds: _Feeds = {}
        for group, (spec, block_bytes) in enumerate(self._groups):
            if isinstance(spec, Recurrent):
                num_blocks, tables = _state_slots(starts)
            else:
                num_blocks, tables = _block_tables(starts, group)
            pool = Pages(num_blocks * block_bytes).bytes.reshape(num_blocks, block_bytes)
            feeds |= {group_input(schema.KV_POOL, group): pool, **tables}
        return feeds


def _block_tables(starts: NDArray[np.int32], group: int) -> tuple[int, _Feeds]:
    counts = -(-np.diff(starts) // _BLOCK_SIZE)
    tables = np.full((len(counts), counts.max()), NO_BLOCK, np.int32)
    tables[np.arange(counts.max()) < counts[:, None]] = np.arange(counts.sum())
    return int(counts.sum()), {group_input(schema.BLOCK_TABLES, group): tables}


def _state_slots(starts: NDArray[np.int32]) -> tuple[int, _Feeds]:
    """Each row's last token must write a slot. One more slot is the source that is never read."""
    num_rows = len(starts) - 1
    targets = np.full(starts[-1], NO_BLOCK, np.int32)
    targets[starts[1:] - 1] = np.arange(num_rows)
    sources = np.full(num_rows, num_rows, np.int32)
    return num_rows + 1, {schema.STATE_SOURCES: sources, schema.STATE_TARGETS: targets}
