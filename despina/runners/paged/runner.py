"""Runs a step as one ONNX Runtime call over all its sequences' new tokens."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

import despina
from despina.errors import SetupError
from despina.kernels import cross_schema, library, schema
from despina.kernels.compiler import LIBRARY
from despina.protocol.step import DraftPlan, DraftRow, Floats, Span, StepPlan, StepResult
from despina.runners.interface import PortableKv, RunnerInfo
from despina.runners.memory import plan_layout
from despina.runners.packed_store import stamps
from despina.runners.paged.adapters import ADAPTER_IDS, NO_ADAPTER, attach_adapters
from despina.runners.paged.fingerprint import Fingerprint
from despina.runners.paged.head import ROWS, Head
from despina.runners.paged.layers import Layers
from despina.runners.paged.peft import adapter_files
from despina.runners.paged.pool import (
    KvPools,
    kv_dtype_of,
)
from despina.runners.paged.routes import expose_routes
from despina.runners.paged.session import PackedSession
from despina.runners.paged.shared_kv import skip_shared_layers
from despina.runners.paged.sources import Sources
from despina.runners.paged.thread_groups import ThreadGroups
from despina.runners.stored import data_files, read_graph
from despina.settings import DecoderSettings

#: By build, where it is not 8.
_CHEAP_TOKENS = {"portable": 4, "vnni": 18, "vnni_amd": 18, "amx": 18}


class PagedRunner:
    def __init__(
        self,
        graph: Path,
        settings: DecoderSettings,
        context_length: int,
        model_id: str = "",
        layers: range | None = None,
        head: Path | None = None,
    ) -> None:
        """`model_id` is what adapters must have been trained on.

        With `layers`, it holds only those layers' weights and state, and is run by `compute`.
        """
        self._graph = graph
        self._settings = settings
        self._context_length = context_length
        self._model_id = model_id
        self._layers = layers
        self._head_graph = head
        self._head: Head | None = None
        self._workers = ThreadGroups(settings)
        self._isa = library.chosen_isa()
        self._build = library.INSTRUCTION_SETS[self._isa]
        self._kv_dtype = kv_dtype_of(settings)
        model = read_graph(graph)
        self._workers.check_model(model.graph)
        self._files = data_files(graph, model.graph.initializer)
        self._files += adapter_files(settings.lora_modules)
        if head:
            self._files += [head, *data_files(head, read_graph(head).graph.initializer)]
        widths = {
            each.name: each.type.tensor_type.shape.dim[-1].dim_value for each in model.graph.output
        }
        self._route_bytes = 0
        source = cross_schema.source_shape(model.graph)
        self._sources = Sources(source, settings.block_size) if source else None
        session = self._open(model)
        self._session: PackedSession | None = session
        head_bytes = self._head.weights_bytes if self._head else 0
        layout = plan_layout(
            session.groups, settings, context_length, session.held_bytes + head_bytes
        )
        self.kv = KvPools(layout)
        self._file_stamps = self._stamp_files()
        self.inputs = set(session.inputs)
        self.info = RunnerInfo(
            name="paged",
            num_logits=widths[schema.LOGITS],
            hidden_size=widths.get(schema.HIDDEN_STATES),
            kv_cache_dtype=self._kv_dtype,
            adapters=tuple(settings.lora_modules),
            cheap_tokens=_CHEAP_TOKENS.get(self._build, 8),
            route_bytes=self._route_bytes,
            weights_bytes=session.weights_bytes + head_bytes,
            has_draft_head=bool(head),
            takes_embeds=schema.EMBEDS_ROWS in session.inputs,
            text_start=source.text_start if source else 0,
        )

    def run(self, plan: StepPlan) -> StepResult:
        outputs = self.compute(plan, {})
        if self._head:
            self._head.follow(plan.spans, outputs.pop(ROWS), self.kv.pools)
        return StepResult(**outputs)

    def draft(self, plan: DraftPlan) -> list[DraftRow]:
        assert self._head
        return self._head.draft(plan, self.kv.pools)

    def compute(self, plan: StepPlan, rows: Mapping[str, Floats]) -> dict[str, Any]:
        """The graph's outputs, by name. `rows` has what earlier layers have given."""
        session = self._session
        assert session, "The weights are unloaded."
        spans, of_sources = self._sources.split(plan.spans) if self._sources else (plan.spans, {})
        feeds = {**rows, **of_sources, **session.feeds(spans, self.kv.pools)}
        if self.info.adapters:
            feeds[ADAPTER_IDS] = self._adapter_ids(plan.spans)
        unwanted = None if plan.wants_hidden_states else schema.HIDDEN_STATES
        outputs = [name for name in session.outputs if name != unwanted]
        return dict(zip(outputs, session.run(feeds, outputs), strict=True))

    def unload(self) -> None:
        self._session = self._head = None

    def load(self) -> None:
        self._check_files()
        self._session = self._open(read_graph(self._graph))

    def portable_kv(self) -> PortableKv:
        fingerprint = cache(self._fingerprint)
        return PortableKv(self.kv.pools, lambda name: fingerprint().hash_for(name), self._digest)

    def describe_setup(self) -> str:
        files = stamps(path.resolve() for path in (LIBRARY, self._graph, *self._files))
        versions = despina.__version__, onnxruntime.__version__
        cpu = self._build, library.supported_instruction_sets(), self._workers.threads
        return ascii((files, versions, cpu, self._context_length, self._settings.model_dump_json()))

    def _fingerprint(self) -> Fingerprint:
        self._check_files()
        return Fingerprint.of(self._graph, self._settings, self._context_length, self._head_graph)

    def _digest(self) -> bytes:
        """The fingerprint, and every byte of the weights and the operator library."""
        digest = hashlib.sha256(ascii((self._fingerprint(), self.kv.layout.groups)).encode())
        for path in (LIBRARY, *self._files):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.digest()

    def _open(self, model: onnx.ModelProto) -> PackedSession:
        """Makes the changes to the graph that the settings ask for."""
        graph, isa, threads = model.graph, self._isa, self._workers.threads
        schema.choose_frequencies(graph, self._context_length)
        is_quantized = any(node.op_type in schema.QUANTIZED_MATMULS for node in graph.node)
        # Without VNNI, AVX-512 multiplies int16 no faster than floats.
        integer_math = is_quantized and self._kv_dtype != "float32" and self._build != "avx512"
        if self._head_graph:
            self._head = Head(self._head_graph, model, self._graph, self._settings, integer_math)
        else:
            skip_shared_layers(graph)
        weights = {}
        if adapters := self._settings.lora_modules:
            weights = attach_adapters(graph, adapters, self._model_id, isa=isa, threads=threads)
        if self._settings.enable_return_routed_experts:
            self._route_bytes = expose_routes(graph)
        if self._layers is not None:
            Layers(graph).keep(self._layers)
            read = {each.name for each in graph.input}
            weights = {name: each for name, each in weights.items() if name in read}
        return PackedSession(
            model,
            self._graph,
            self._settings,
            integer_math=integer_math,
            constants=weights,
            groups=self._head.layout.groups if self._head else None,
        )

    def _check_files(self) -> None:
        """All that was worked out at the start holds only for the same files."""
        if self._stamp_files() != self._file_stamps:
            raise SetupError(f"The files of {self._graph} have changed. Restart the server.")

    def _stamp_files(self) -> list[tuple[int, int] | None]:
        found = (path.stat() if path.exists() else None for path in (self._graph, *self._files))
        return [each and (each.st_size, each.st_mtime_ns) for each in found]

    def _adapter_ids(self, spans: Sequence[Span]) -> NDArray[np.int32]:
        names = self.info.adapters
        ids = [NO_ADAPTER if span.adapter is None else names.index(span.adapter) for span in spans]
        return np.repeat(np.array(ids, np.int32), [len(span.token_ids) for span in spans])
