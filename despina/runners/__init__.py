"""Runners own the ONNX Runtime sessions and the KV tensors. The engine sees only `Runner`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from despina.errors import SetupError
from despina.runners.pipeline.placement import Placement

if TYPE_CHECKING:
    from despina.formats.manifest import Manifest
    from despina.kv_cache.spec import Group
    from despina.runners.interface import Runner
    from despina.runners.stock import RunnableGraph
    from despina.settings import DecoderSettings


def open_runner(
    folder: Path, manifest: Manifest, settings: DecoderSettings, remote: RunnableGraph | None = None
) -> Runner:
    """`folder` is the decoder's version folder. Only the chosen runner's code is imported."""
    if placement := Placement.read(folder):
        from despina.runners.pipeline.runner import PipelineRunner

        return PipelineRunner(settings, placement)
    name = manifest.runner if settings.runner == "auto" else settings.runner
    if name != "paged":
        if settings.tensor_parallel_size > 1 or settings.enable_expert_parallel:
            raise SetupError(
                f"Tensor and expert parallelism need the paged runner, and {manifest.model_id} "
                f"runs on {name}. Use --threads alone."
            )
        from despina.runners.stock import open_bls, open_stock

        if name == "bls":
            return open_bls(folder, manifest, settings, remote)
        return open_stock(folder, manifest, settings)
    if manifest.runner != "paged":
        raise SetupError(
            f"{manifest.model_id} cannot use --runner paged, because its graph could not be "
            "rewritten onto paged attention. Use --runner auto, or serve the model's checkpoint."
        )
    from despina.runners.paged import PagedRunner
    from despina.runners.paged.head import find_head

    graph = manifest.graph_path(folder)
    context_length = max(manifest.context_length, settings.max_model_len or 0)
    head = find_head(graph, settings)
    return PagedRunner(graph, settings, context_length, manifest.source_id, head=head)


def kv_groups(folder: Path, manifest: Manifest, settings: DecoderSettings) -> tuple[Group, ...]:
    """What its runner would keep for a sequence. It reads no weights."""
    from despina.runners.paged.head import HeadLayout, find_head
    from despina.runners.paged.pool import groups_of
    from despina.runners.stock.opening import stock_group
    from despina.runners.stored import read_graph

    if manifest.runner != "paged" or settings.runner not in ("auto", "paged"):
        return (stock_group(folder, manifest, settings),)
    path = manifest.graph_path(folder)
    graph = read_graph(path).graph
    if head := find_head(path, settings):
        return HeadLayout(graph, read_graph(head), settings).groups
    return groups_of(graph.node, settings)
