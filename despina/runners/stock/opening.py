"""Builds the stock and BLS runners for a stored decoder, or says why they cannot serve it."""

import logging
from pathlib import Path

from despina.errors import SetupError
from despina.formats.imported import is_imported
from despina.formats.manifest import Manifest
from despina.kv_cache.spec import Group
from despina.machine import memory_limit
from despina.runners.interface import RunnerInfo
from despina.runners.memory import plan_layout
from despina.runners.stock.local import LocalGraph, imported_graph
from despina.runners.stock.past import PastPool, past_group
from despina.runners.stock.runner import StockRunner
from despina.runners.stock.signature import RunnableGraph, Signature
from despina.runners.stored import read_graph, weights_bytes
from despina.settings import DecoderSettings

logger = logging.getLogger(__name__)

_MAX_LOCAL_RUN_BYTES = 2**30
#: By BLS every byte crosses shared memory, so large batches save nothing.
_MAX_REMOTE_RUN_BYTES = 64 * 2**20
_POOL_DTYPES = ("float16", "float32")


def open_stock(folder: Path, manifest: Manifest, settings: DecoderSettings) -> StockRunner:
    graph_folder = manifest.graph_path(folder).parent
    if manifest.is_attached:
        raise SetupError(
            f"{manifest.model_id} cannot use --runner stock, because it was attached to the "
            f"Triton model {manifest.logits_model}, which runs its own graph. Use --runner auto."
        )
    if manifest.runner == "paged" and not is_imported(graph_folder):
        raise SetupError(
            f"{manifest.model_id} cannot use --runner stock, which is for ONNX exports, because "
            "it was converted from a checkpoint. Use --runner auto, paged or bls."
        )
    signature = Signature.read(graph_folder)
    path = imported_graph(graph_folder)
    info, kv = _plan("stock", signature, manifest, settings, weights_bytes(path))
    graph = LocalGraph(path, settings.threads)
    return StockRunner(graph, signature, info, kv, min(_MAX_LOCAL_RUN_BYTES, memory_limit() // 16))


def open_bls(
    folder: Path, manifest: Manifest, settings: DecoderSettings, remote: RunnableGraph | None
) -> StockRunner:
    if remote is None:
        raise SetupError(
            f"{manifest.model_id} runs by BLS, which only a decoder's main model can do, inside "
            "Triton. Use a checkpoint or an ONNX folder here."
        )
    signature = _remote_signature(folder, manifest)
    info, kv = _plan("bls", signature, manifest, settings, 0)
    return StockRunner(remote, signature, info, kv, _MAX_REMOTE_RUN_BYTES)


def stock_group(folder: Path, manifest: Manifest, settings: DecoderSettings) -> Group:
    """What the stock or the BLS runner would keep."""
    signature = _remote_signature(folder, manifest)
    name = manifest.runner if settings.runner == "auto" else settings.runner
    dtype = _kv_cache_dtype(name, signature, settings.kv_cache_dtype)
    return past_group(signature.past, settings.block_size, dtype)


def _remote_signature(folder: Path, manifest: Manifest) -> Signature:
    if manifest.is_attached:
        return Signature.read(folder)
    graph = manifest.graph_path(folder)
    if is_imported(graph.parent):
        return Signature.read(graph.parent)
    logits = read_graph(graph).graph.output[0]
    return Signature.without_cache(logits.type.tensor_type.shape.dim[-1].dim_value)


def _plan(
    name: str, signature: Signature, manifest: Manifest, settings: DecoderSettings, weights: int
) -> tuple[RunnerInfo, PastPool]:
    if settings.lora_modules:
        raise SetupError(
            f"The {name} runner cannot apply --lora-modules. Serve the base model's checkpoint "
            "with --runner auto, or merge the adapter before you export."
        )
    if (settings.max_model_len or 0) > manifest.context_length:
        raise SetupError(
            f"{manifest.model_id} changes its rope after {manifest.context_length:,} tokens, and "
            "only the paged runner can go past that. Lower --max-model-len, or use --runner auto."
        )
    kv_cache_dtype = _kv_cache_dtype(name, signature, settings.kv_cache_dtype)
    if not signature.past:
        _warn_of_recompute(manifest)
    group = past_group(signature.past, settings.block_size, kv_cache_dtype)
    layout = plan_layout((group,), settings, manifest.context_length, weights)
    info = RunnerInfo(
        name=name,
        num_logits=signature.num_logits,
        hidden_size=signature.hidden_states.shape[-1] if signature.hidden_states else None,
        kv_cache_dtype=kv_cache_dtype,
        # A draft takes its sequence out of the batch. Without a cache there is no batch, and a
        # few more tokens are nothing beside those that are computed again, if they share a run.
        verifies_cheaply=not (signature.past or settings.batch_invariant)
        and signature.logits.shape[1:-1] == (None,),
        weights_bytes=weights,
        has_fixed_order=False,
        is_remote=name == "bls",
    )
    return info, PastPool(signature.past, layout, kv_cache_dtype)


def _kv_cache_dtype(name: str, signature: Signature, asked: str) -> str:
    own = signature.past[0].dtype if signature.past else "none"
    if asked in ("auto", own):
        return own
    if own in _POOL_DTYPES and asked in _POOL_DTYPES:
        return asked
    reason = (
        "keeps its cache in float16 or float32" if own in _POOL_DTYPES else "has no float cache"
    )
    raise SetupError(
        f"--kv-cache-dtype {asked} cannot be used, because this graph {reason} on the {name} "
        "runner. Leave the option out, or serve the model's checkpoint on the paged runner."
    )


def _warn_of_recompute(manifest: Manifest) -> None:
    cure = (
        "leave out --runner"
        if manifest.runner == "paged"
        else "serve the model's safetensors checkpoint or an onnxruntime-genai build of it; an "
        "export made with --task text-generation-with-past also has a cache"
    )
    logger.warning(
        "%s runs without a KV cache, so its whole sequence is computed again for every token: "
        "after 500 tokens, each new one takes as long as a 500-token prompt. "
        "For the fast path, %s.",
        manifest.model_id,
        cure,
    )
