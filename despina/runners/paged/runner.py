"""Runs a step as one ONNX Runtime call over all its sequences' new tokens."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from despina.kernels import library, schema
from despina.kv_cache.spec import Recurrent
from despina.machine import available_cpus
from despina.protocol.step import NO_BLOCK, Span, StepPlan, StepResult
from despina.runners.interface import RunnerInfo
from despina.runners.memory import plan_layout
from despina.runners.paged.adapters import ADAPTER_IDS, NO_ADAPTER, attach_adapters
from despina.runners.paged.fusion import fuse_matmuls
from despina.runners.paged.pool import KvPools, declare_group_inputs, group_input, lay_out_pool
from despina.runners.session import open_packed_session
from despina.runners.stored import read_graph
from despina.settings import DecoderSettings

_CHEAP_TOKENS = {"portable": 4, "avx2": 8, "avx512": 8, "vnni": 18}


class PagedRunner:
    def __init__(
        self, graph: Path, settings: DecoderSettings, context_length: int, model_id: str = ""
    ) -> None:
        """`model_id` is what adapters must have been trained on."""
        model = read_graph(graph)
        schema.choose_frequencies(model.graph, context_length)
        threads = settings.threads or available_cpus()
        isa = library.chosen_isa()
        build = library.INSTRUCTION_SETS[isa]
        kv_dtype = "float16" if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype
        is_quantized = any(node.op_type == "MatMulNBits" for node in model.graph.node)
        groups = lay_out_pool(
            model.graph.node,
            kv_dtype=kv_dtype,
            block_size=settings.block_size,
            # Without VNNI, AVX-512 multiplies int16 no faster than floats.
            integer_math=is_quantized and kv_dtype != "float32" and build != "avx512",
            isa=isa,
            threads=threads,
        )
        declare_group_inputs(model.graph, groups)
        self.kv = KvPools(plan_layout(groups, settings, context_length))
        self._feeds: dict[str, NDArray[Any]] = {
            group_input(schema.KV_POOL, group): pool for group, pool in enumerate(self.kv.pools)
        }
        if settings.lora_modules:
            self._feeds |= attach_adapters(
                model.graph, settings.lora_modules, model_id, isa=isa, threads=threads
            )
        self._feeds |= fuse_matmuls(model.graph, graph, isa=isa, threads=threads)
        self._session = open_packed_session(model, graph, threads)
        widths = {output.name: output.shape[-1] for output in self._session.get_outputs()}
        inputs = {each.name: each.shape for each in self._session.get_inputs()}
        self._embeds_width = inputs[schema.EMBEDS_ROWS][1] if schema.EMBEDS_ROWS in inputs else None
        self.info = RunnerInfo(
            name="paged",
            num_logits=widths[schema.LOGITS],
            hidden_size=widths.get(schema.HIDDEN_STATES),
            kv_cache_dtype=kv_dtype,
            adapters=tuple(settings.lora_modules),
            cheap_tokens=_CHEAP_TOKENS[build],
        )

    def run(self, plan: StepPlan) -> StepResult:
        outputs = [schema.LOGITS, *([schema.HIDDEN_STATES] if plan.wants_hidden_states else [])]
        feeds = _pack(plan.spans) | self._pack_tables(plan.spans) | self._feeds
        if self._embeds_width:
            feeds |= _pack_prompt_embeds(plan.spans, self._embeds_width)
        if self.info.adapters:
            feeds[ADAPTER_IDS] = self._adapter_ids(plan.spans)
        return StepResult(*self._session.run(outputs, feeds))

    def _pack_tables(self, spans: Sequence[Span]) -> dict[str, NDArray[np.int32]]:
        feeds = {}
        for group, (spec, _) in enumerate(self.kv.layout.groups):
            tables = [span.block_tables[group] for span in spans]
            if isinstance(spec, Recurrent):
                targets = [slot for table in tables for slot in table[1:]]
                feeds[schema.STATE_SOURCES] = np.array([table[0] for table in tables], np.int32)
                feeds[schema.STATE_TARGETS] = np.array(targets, np.int32)
            else:
                feeds[group_input(schema.BLOCK_TABLES, group)] = _padded(tables)
        return feeds

    def _adapter_ids(self, spans: Sequence[Span]) -> NDArray[np.int32]:
        names = self.info.adapters
        ids = [NO_ADAPTER if span.adapter is None else names.index(span.adapter) for span in spans]
        return np.repeat(np.array(ids, np.int32), [len(span.token_ids) for span in spans])


def _pack_prompt_embeds(spans: Sequence[Span], width: int) -> dict[str, NDArray[Any]]:
    tokens: list[int] = []
    rows = [np.empty((0, width), np.float32)]
    num_earlier = 0
    for span in spans:
        for embeds in span.prompt_embeds:
            first = num_earlier + embeds.start - span.start
            tokens.extend(range(first, first + len(embeds.rows)))
            rows.append(embeds.rows)
        num_earlier += len(span.token_ids)
    return {
        schema.EMBEDS_TOKENS: np.array(tokens, np.int64).reshape(-1, 1),
        schema.EMBEDS_ROWS: np.concatenate(rows),
    }


def _padded(tables: list[Sequence[int]]) -> NDArray[np.int32]:
    """The operator refuses the padding, so a table that is too short touches no other's block."""
    padded = np.full((len(tables), max(map(len, tables), default=0)), NO_BLOCK, np.int32)
    for row, table in zip(padded, tables, strict=True):
        row[: len(table)] = table
    return padded


def _pack(spans: Sequence[Span]) -> dict[str, NDArray[Any]]:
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
