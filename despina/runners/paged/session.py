"""The one way to run a graph of ours: a decoder's, an encoder's, a vision tower's or a probe's."""

from collections.abc import Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnxruntime import RunOptions

from despina.kernels import encoder_schema, library, schema
from despina.kv_cache.spec import Group, Recurrent
from despina.machine import held_bytes
from despina.protocol.step import NO_BLOCK, Span
from despina.protocol.tensors import Tensors
from despina.runners.memory import reserve
from despina.runners.paged.fusion import fuse_matmuls
from despina.runners.paged.mapping import map_panels
from despina.runners.paged.pool import declare_group_inputs, group_input, kv_dtype_of, lay_out_pool
from despina.runners.paged.read_ahead import plan_read_ahead
from despina.runners.paged.shared_kv import OUTPUT_STARTS
from despina.runners.paged.thread_groups import ThreadGroups
from despina.runners.session import open_packed_session
from despina.runners.stored import evictable_bytes, weight_sizes
from despina.settings import DecoderSettings

Feeds = dict[str, NDArray[Any]]
#: For each group, a row of bytes for each block.
Pools = Sequence[NDArray[np.uint8]]


class PackedSession:
    """Sequences lie end to end in its inputs, with no padding."""

    def __init__(
        self,
        model: onnx.ModelProto,
        path: Path,
        settings: DecoderSettings,
        *,
        integer_math: bool = False,
        constants: Tensors | None = None,
        groups: tuple[Group, ...] | None = None,
    ) -> None:
        """Rewrites `model`, which was read from `path`. Every run is fed the `constants`.

        `groups` are those of a pool that it shares with another graph, and has been laid out in.
        """
        graph, self._workers = model.graph, ThreadGroups(settings)
        target = {"isa": library.chosen_isa(), "threads": self._workers.threads}
        self._block_size = settings.block_size
        self.groups = groups or lay_out_pool(
            graph.node,
            kv_dtype=kv_dtype_of(settings),
            block_size=settings.block_size,
            integer_math=integer_math,
            **target,
        )
        declare_group_inputs(graph, self.groups)
        # Without VNNI, AVX-512 multiplies int16 no faster than floats.
        is_quantized = any(node.op_type in schema.QUANTIZED_MATMULS for node in graph.node)
        is_faster = library.INSTRUCTION_SETS[target["isa"]] != "avx512"
        added = target | {"integer_math": int(is_quantized and is_faster)}
        for node in graph.node:
            if node.op_type == encoder_schema.ATTENTION:
                node.attribute.extend(onnx.helper.make_attribute(*item) for item in added.items())
        cache_bytes = int(settings.packed_cache_size * 2**30)
        is_divided = settings.tensor_parallel_size > 1
        reads_ahead, evictable = plan_read_ahead(graph, is_divided), evictable_bytes(graph)
        packed = fuse_matmuls(
            graph, path, cache_bytes=cache_bytes, in_one_array=is_divided, **target
        )
        self._constants = {name: self._workers.place(graph, each) for name, each in packed.items()}
        self._constants |= constants or {}
        self.weights_bytes = sum(weight_sizes(graph).values())
        self.weights_bytes += sum(each.nbytes for each in self._constants.values())
        self.held_bytes = held_bytes(self.weights_bytes, evictable)
        self._constants |= map_panels(graph, path, fits=not reads_ahead)
        self._session = open_packed_session(
            model, path, self._workers.threads, self._workers.pinned_cores()
        )
        #: The shape of each.
        self.inputs: dict[str, Any] = {each.name: each.shape for each in self._session.get_inputs()}
        self.outputs: list[str] = [each.name for each in self._session.get_outputs()]

    def run(
        self,
        feeds: Tensors,
        outputs: Sequence[str] | None = None,
        options: RunOptions | None = None,
    ) -> list[NDArray[Any]]:
        """Feeds that the graph has no use for are left out."""
        read = {name: feeds[name] for name in feeds if name in self.inputs} | self._constants
        with self._workers.running():
            return list(self._session.run(outputs, read, options))

    def feeds(self, spans: Sequence[Span], pools: Pools) -> Feeds:
        feeds = _token_feeds(spans)
        if schema.EMBEDS_TOKENS in self.inputs:  # A probe's part of a graph may lack the rows.
            feeds |= _embeds_feeds(spans, width=self.inputs.get(schema.EMBEDS_ROWS, [0])[-1])
        if schema.ROPE_POSITIONS in self.inputs:
            feeds[schema.ROPE_POSITIONS] = np.concatenate([*map(_rope_positions, spans)])
        if schema.LAST_VISIBLE in self.inputs:
            feeds[schema.LAST_VISIBLE] = np.concatenate([*map(_last_visible, spans)])
        if OUTPUT_STARTS in self.inputs:
            counts = [0, *(span.num_outputs for span in spans)]
            feeds[OUTPUT_STARTS] = np.cumsum(counts, dtype=np.int32)
        for group, (spec, _) in enumerate(self.groups):
            feeds[group_input(schema.KV_POOL, group)] = pools[group]
            tables = [span.block_tables[group] for span in spans]
            if isinstance(spec, Recurrent):
                targets = [slot for table in tables for slot in table[2:]]
                feeds[schema.STATE_SOURCES] = np.array([table[:2] for table in tables], np.int32)
                feeds[schema.STATE_TARGETS] = np.array(targets, np.int32)
            else:
                feeds[group_input(schema.BLOCK_TABLES, group)] = _padded(tables)
        return feeds

    def feeds_of_whole(self, sequences: Sequence[Sequence[int]]) -> Feeds:
        """For sequences that begin and end in one run. Their pools last as long as the feeds."""
        free_ids = [count(1) for _ in self.groups]

        def table(group: int, length: int) -> list[int]:
            if isinstance(self.groups[group].spec, Recurrent):
                # The state before position 0 is never read, but the last must be written.
                return [0, 0, *[NO_BLOCK] * (length - 1), next(free_ids[group])]
            return list(islice(free_ids[group], -(-length // self._block_size)))

        spans = [
            Span(ids, 0, [table(group, len(ids)) for group in range(len(self.groups))], 0)
            for ids in sequences
        ]
        pools = [
            reserve(next(ids) * size).reshape(-1, size)
            for ids, (_, size) in zip(free_ids, self.groups, strict=True)
        ]
        return self.feeds(spans, pools)


def _token_feeds(spans: Sequence[Span]) -> Feeds:
    token_ids: list[int] = []
    positions: list[int] = []
    rows: list[int] = []
    starts = [0]
    for span in spans:
        token_ids.extend(span.token_ids)
        positions.extend(range(span.start, span.start + len(span.token_ids)))
        rows.extend(range(len(token_ids) - span.num_outputs, len(token_ids)))
        starts.append(len(token_ids))
    return {
        schema.INPUT_IDS: np.array(token_ids, np.int64),
        schema.POSITIONS: np.array(positions, np.int64),
        schema.SEQUENCE_STARTS: np.array(starts, np.int32),
        schema.OUTPUT_ROWS: np.array(rows, np.int64),
    }


def _embeds_feeds(spans: Sequence[Span], width: int) -> Feeds:
    tokens: list[int] = []
    rows = [np.empty((0, width), np.float32)]
    num_earlier = 0
    for span in spans:
        for embeds in span.prompt_embeds:
            first = num_earlier + embeds.start - span.start
            tokens.extend(range(first, first + embeds.length))
            assert embeds.rows is not None
            rows.append(embeds.rows)
        num_earlier += len(span.token_ids)
    return {
        schema.EMBEDS_TOKENS: np.array(tokens, np.int64).reshape(-1, 1),
        schema.EMBEDS_ROWS: np.concatenate(rows),
    }


def _rope_positions(span: Span) -> NDArray[np.int64]:
    known = np.zeros((1, 3), np.int64) if span.rope_positions is None else span.rope_positions
    positions = np.arange(span.start, span.start + len(span.token_ids))
    rows = positions.clip(max=len(known) - 1)
    return np.asarray(known[rows] + (positions - rows)[:, None])


def _last_visible(span: Span) -> NDArray[np.int64]:
    last = np.arange(span.start, span.start + len(span.token_ids))
    for embeds in span.prompt_embeds:
        if embeds.joint_end:
            last[embeds.start - span.start : embeds.end - span.start] = embeds.joint_end - 1
    return last


def _padded(tables: list[Sequence[int]]) -> NDArray[np.int32]:
    """The operator refuses the padding, so a table that is too short touches no other's block."""
    padded = np.full((len(tables), max(map(len, tables), default=0)), NO_BLOCK, np.int32)
    for row, table in zip(padded, tables, strict=True):
        row[: len(table)] = table
    return padded
