"""A range of layers, with their weights and their part of each of the model's blocks."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace

from despina.errors import SetupError
from despina.formats.manifest import Manifest
from despina.kernels import schema
from despina.protocol.step import Floats, StepPlan
from despina.runners.paged.fingerprint import Fingerprint
from despina.runners.paged.pool import groups_of
from despina.runners.paged.runner import PagedRunner
from despina.runners.pipeline.messages import Assigned, BlockEdit
from despina.runners.pipeline.placement import Placement, refuse_unsupported
from despina.runners.stored import read_graph
from despina.settings import DecoderSettings


class WholeModel:
    """What each stage knows of the model, without loading any weights."""

    def __init__(self, settings: DecoderSettings, placement: Placement) -> None:
        refuse_unsupported(settings)
        manifest = Manifest.read(placement.model_folder)
        self.path = manifest.graph_path(placement.model_folder)
        self.settings = settings
        self._context_length = max(manifest.context_length, settings.max_model_len or 0)
        self._source_id = manifest.source_id
        is_paged = manifest.runner == "paged" and settings.runner in ("auto", "paged")
        nodes = read_graph(self.path).graph.node if is_paged else []
        if not any(map(schema.projection_modules, nodes)):
            raise SetupError(
                "--pipeline-parallel-size needs the paged runner, and a graph that Despina has "
                f"built itself. Serve the checkpoint of {manifest.model_id}, with --runner auto."
            )
        self.groups = groups_of(nodes, settings)
        self.fingerprint = Fingerprint.of(self.path, settings, self._context_length).with_adapters()
        self.fingerprint["--pipeline-parallel-size"] = str(placement.num_stages)

    def open_part(self, layers: range) -> PagedRunner:
        return PagedRunner(self.path, self.settings, self._context_length, self._source_id, layers)


class Stage:
    """Its callers number the groups as the whole model does. It may lack some of them."""

    def __init__(self, model: WholeModel, layers: range) -> None:
        self.runner = model.open_part(layers)
        specs = [group.spec for group in model.groups]
        #: For each of its own groups, the whole model's.
        self._groups = [specs.index(group.spec) for group in self.runner.kv.layout.groups]
        sizes = (model.groups[group].block_bytes for group in self._groups)
        budgets = (len(pool) * size for pool, size in zip(self.runner.kv.pools, sizes, strict=True))
        self.assigned = Assigned(
            budget_bytes=min(budgets, default=sys.maxsize),
            weights_bytes=self.runner.info.weights_bytes,
            inputs=self.runner.inputs,
        )

    def edit(self, edits: Iterable[BlockEdit]) -> None:
        kv = self.runner.kv
        for method, group, blocks in edits:
            if method == "clear":
                kv.clear()
            elif group in self._groups:
                getattr(kv, method)(self._groups.index(group), *blocks)

    def compute(self, plan: StepPlan, rows: Mapping[str, Floats]) -> dict[str, Floats]:
        spans = [
            replace(span, block_tables=[span.block_tables[group] for group in self._groups])
            for span in plan.spans
        ]
        return self.runner.compute(replace(plan, spans=spans), rows)
