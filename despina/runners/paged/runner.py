"""Runs a step as one ONNX Runtime call over all its sequences' new tokens."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

import despina
from despina.errors import SetupError
from despina.kernels import library, schema
from despina.kernels.compiler import LIBRARY
from despina.kv_cache.spec import Group, Recurrent
from despina.protocol.step import NO_BLOCK, Floats, Span, StepPlan, StepResult
from despina.runners.interface import RunnerInfo
from despina.runners.memory import plan_layout
from despina.runners.packed_store import stamps
from despina.runners.paged.adapters import ADAPTER_IDS, NO_ADAPTER, attach_adapters
from despina.runners.paged.fingerprint import Fingerprint
from despina.runners.paged.fusion import fuse_matmuls
from despina.runners.paged.layers import Layers
from despina.runners.paged.peft import adapter_files
from despina.runners.paged.pool import (
    KvPools,
    declare_group_inputs,
    group_input,
    kv_dtype_of,
    lay_out_pool,
)
from despina.runners.paged.routes import expose_routes
from despina.runners.paged.thread_groups import ThreadGroups
from despina.runners.session import open_packed_session
from despina.runners.stored import data_files, read_graph, weight_sizes
from despina.settings import DecoderSettings

#: By build, where it is not 8.
_CHEAP_TOKENS = {"portable": 4, "vnni": 18}


class PagedRunner:
    def __init__(
        self,
        graph: Path,
        settings: DecoderSettings,
        context_length: int,
        model_id: str = "",
        layers: range | None = None,
    ) -> None:
        """`model_id` is what adapters must have been trained on.

        With `layers`, it holds only those layers' weights and state, and is run by `compute`.
        """
        self._graph = graph
        self._settings = settings
        self._context_length = context_length
        self._model_id = model_id
        self._layers = layers
        self._workers = ThreadGroups(settings)
        self._isa = library.chosen_isa()
        self._build = library.INSTRUCTION_SETS[self._isa]
        self._kv_dtype = kv_dtype_of(settings)
        model = read_graph(graph)
        self._workers.check_model(model.graph)
        self._files = data_files(graph, model.graph.initializer)
        self._files += adapter_files(settings.lora_modules)
        widths = {
            each.name: each.type.tensor_type.shape.dim[-1].dim_value
            for each in (*model.graph.input, *model.graph.output)
        }
        self._embeds_width = widths.get(schema.EMBEDS_ROWS)
        self._feeds: dict[str, NDArray[Any]] = {}
        self._route_bytes = 0
        groups = self._prepare(model)
        weights_bytes = sum(weight_sizes(model.graph).values())
        weights_bytes += sum(feed.nbytes for feed in self._feeds.values())
        self.kv = KvPools(plan_layout(groups, settings, context_length, weights_bytes))
        self._session = self._open(model)
        self._file_stamps = self._stamp_files()
        self.inputs: set[str] = {each.name for each in self._session.get_inputs()}
        self.outputs: list[str] = [each.name for each in self._session.get_outputs()]
        self.info = RunnerInfo(
            name="paged",
            num_logits=widths[schema.LOGITS],
            hidden_size=widths.get(schema.HIDDEN_STATES),
            kv_cache_dtype=self._kv_dtype,
            adapters=tuple(settings.lora_modules),
            cheap_tokens=_CHEAP_TOKENS.get(self._build, 8),
            route_bytes=self._route_bytes,
            weights_bytes=weights_bytes,
        )

    def run(self, plan: StepPlan) -> StepResult:
        return StepResult(**self.compute(plan, {}))

    def compute(self, plan: StepPlan, rows: Mapping[str, Floats]) -> dict[str, Any]:
        """The graph's outputs, by name. `rows` has what earlier layers have given."""
        feeds = {**rows, **_pack(plan.spans), **self._pack_tables(plan.spans), **self._feeds}
        if self._embeds_width:
            feeds |= _pack_prompt_embeds(plan.spans, self._embeds_width)
        if self.info.adapters:
            feeds[ADAPTER_IDS] = self._adapter_ids(plan.spans)
        unwanted = None if plan.wants_hidden_states else schema.HIDDEN_STATES
        outputs = [name for name in self.outputs if name != unwanted]
        read = {name: values for name, values in feeds.items() if name in self.inputs}
        with self._workers.running():
            return dict(zip(outputs, self._session.run(outputs, read), strict=True))

    def unload(self) -> None:
        self._session = None
        self._feeds.clear()

    def load(self) -> None:
        self._check_files()
        model = read_graph(self._graph)
        self._prepare(model)
        self._session = self._open(model)

    def fingerprint(self) -> Fingerprint:
        self._check_files()
        return Fingerprint.of(self._graph, self._settings, self._context_length)

    def describe_setup(self) -> str:
        """Changes with the files, the settings, the code and the CPU, and reads no weights."""
        files = stamps(path.resolve() for path in (LIBRARY, self._graph, *self._files))
        versions = despina.__version__, onnxruntime.__version__
        cpu = self._build, library.supported_instruction_sets(), self._workers.threads
        return ascii((files, versions, cpu, self._context_length, self._settings.model_dump_json()))

    def digest(self) -> bytes:
        """The fingerprint, and every byte of the weights and the operator library."""
        digest = hashlib.sha256(ascii((self.fingerprint(), self.kv.layout.groups)).encode())
        for path in (LIBRARY, *self._files):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.digest()

    def _prepare(self, model: onnx.ModelProto) -> tuple[Group, ...]:
        """Makes the changes that the settings ask for, packs, and says what state is kept."""
        graph, isa, threads = model.graph, self._isa, self._workers.threads
        schema.choose_frequencies(graph, self._context_length)
        is_quantized = any(node.op_type in schema.QUANTIZED_MATMULS for node in graph.node)
        if adapters := self._settings.lora_modules:
            self._feeds = attach_adapters(graph, adapters, self._model_id, isa=isa, threads=threads)
        if self._settings.enable_return_routed_experts:
            self._route_bytes = expose_routes(graph)
        if self._layers is not None:
            Layers(graph).keep(self._layers)
            read = {each.name for each in graph.input}
            self._feeds = {name: feed for name, feed in self._feeds.items() if name in read}
        groups = lay_out_pool(
            graph.node,
            kv_dtype=self._kv_dtype,
            block_size=self._settings.block_size,
            # Without VNNI, AVX-512 multiplies int16 no faster than floats.
            integer_math=is_quantized and self._kv_dtype != "float32" and self._build != "avx512",
            isa=isa,
            threads=threads,
        )
        declare_group_inputs(graph, groups)
        cache_bytes = int(self._settings.packed_cache_size * 2**30)
        packed = fuse_matmuls(graph, self._graph, isa=isa, threads=threads, cache_bytes=cache_bytes)
        self._feeds |= {name: self._workers.place(graph, each) for name, each in packed.items()}
        return groups

    def _open(self, model: onnx.ModelProto) -> onnxruntime.InferenceSession:
        self._feeds |= {
            group_input(schema.KV_POOL, group): pool for group, pool in enumerate(self.kv.pools)
        }
        workers = self._workers
        return open_packed_session(model, self._graph, workers.threads, workers.pinned_cores())

    def _check_files(self) -> None:
        """All that was worked out at the start holds only for the same files."""
        if self._stamp_files() != self._file_stamps:
            raise SetupError(f"The files of {self._graph} have changed. Restart the server.")

    def _stamp_files(self) -> list[tuple[int, int] | None]:
        found = (path.stat() if path.exists() else None for path in (self._graph, *self._files))
        return [each and (each.st_size, each.st_mtime_ns) for each in found]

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
