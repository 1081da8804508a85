"""Builds a decoder's engine, its connectors, its task prompts and its draft model."""

import logging
import math
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, cast

from despina.engine.draft_head import HeadDrafter
from despina.engine.draft_model import CATCH_UP_TOKENS, DraftModel
from despina.engine.draws import Draws
from despina.engine.engine import Engine
from despina.engine.events import Ended
from despina.engine.pipelined import PipelinedEngine, PipelinedLimits
from despina.engine.request import Request
from despina.engine.scheduler import StepLimits
from despina.errors import RequestError, SetupError
from despina.formats.manifest import HEAD_FILE, Manifest
from despina.kv_cache.connector import Connector
from despina.kv_cache.manager import KvCacheManager
from despina.kv_cache.tables import CachePolicy
from despina.machine import cache_dir
from despina.protocol.tensors import triton_name
from despina.runners import open_runner
from despina.runners.interface import DraftingRunner, PipelinedRunner, PortableKv, Runner
from despina.runners.isolated import IsolatedRunner
from despina.serving.kv_offload.connector import DiskConnector
from despina.serving.kv_offload.store import DiskStore
from despina.settings import DecoderSettings
from despina.text import TextModel

if TYPE_CHECKING:
    from despina.media.tower import TowerRunner

logger = logging.getLogger(__name__)

_LOAD_POLL_SECONDS = 0.005
_RECURRENT_SETTINGS = {"mamba_cache_mode", "mamba_block_size"}


def build_engine(
    runner: Runner,
    settings: DecoderSettings,
    vocab_size: int,
    is_isolated: bool = False,
    max_joint_tokens: int = 0,
) -> Engine:
    """It takes the runner's KV pool, which nothing else may use from here on."""
    layout = runner.kv.layout
    limits = (PipelinedLimits if isinstance(runner, PipelinedRunner) else StepLimits)(
        settings.max_num_seqs,
        settings.max_num_batched_tokens,
        runner.info.cheap_tokens,
        draft_tokens=settings.spec_tokens,
        is_isolated=is_isolated,
    )
    if (settings.spec_tokens or 0) >= limits.max_span_tokens:
        logger.warning(
            "--max-num-batched-tokens leaves room for drafts of %d tokens, not --spec-tokens %d.",
            limits.max_span_tokens - 1,
            settings.spec_tokens,
        )
    if not layout.is_recurrent:
        for name in settings.model_dump(include=_RECURRENT_SETTINGS, exclude_defaults=True):
            raise SetupError(
                f"--{name.replace('_', '-')} is for models with recurrent layers, and this one "
                "has none. Leave it out."
            )
    if settings.enable_return_routed_experts and not runner.info.route_bytes:
        raise SetupError(
            "--enable-return-routed-experts needs a mixture of experts, converted from its "
            "checkpoint and on the paged runner. Leave it out."
        )
    policy = CachePolicy(
        is_enabled=settings.caches_prefixes,
        max_sessions=settings.max_sessions,
        step_tokens=max(limits.max_span_tokens, layout.block_size * is_isolated, max_joint_tokens),
        snapshot_interval=layout.blocks_for(settings.mamba_block_size) * layout.block_size,
        keeps_every_snapshot=settings.mamba_cache_mode == "all",
    )
    kv_cache = KvCacheManager(runner.kv, policy)
    if kv_cache.max_tokens() <= layout.block_size:
        raise SetupError("The KV pool is too small to use. Raise --kv-cache-memory-bytes.")
    if isinstance(runner, PipelinedRunner):
        return PipelinedEngine(runner, kv_cache, limits, vocab_size)
    return Engine(IsolatedRunner(runner) if is_isolated else runner, kv_cache, limits, vocab_size)


def open_connectors(
    settings: DecoderSettings,
    model_id: str,
    engine: Engine,
    kv: PortableKv | None,
    towers: "Iterable[TowerRunner]",
) -> list[Connector]:
    """The disk comes first, so that a peer is asked only for what is not there."""
    if kv is None:
        if settings.kv_offloading_size or settings.prefill_peers:
            flag = "--prefill-peers" if settings.prefill_peers else "--kv-offloading-size"
            raise SetupError(f"{flag} needs the paged runner, which {model_id} does not run on.")
        return []
    connectors: list[Connector] = []
    layout = engine.kv_cache.layout
    if settings.kv_offloading_size:
        store = _open_store(settings.kv_offloading_dir, settings.kv_offloading_size)
        # A block's key names its picture, and not the tower that encoded it.
        digest = kv.full_digest() + b"".join(tower.digest() for tower in towers)
        connectors.append(DiskConnector(kv.pools, layout, store, digest, engine.totals))
    if settings.prefill_peers:
        # Importing gRPC costs time and memory that a decoder without peers need not spend.
        from despina.serving.kv_transfer.connector import PeerConnector

        connectors.append(PeerConnector(kv, layout, triton_name(model_id), settings, engine.totals))
    return connectors


def _open_store(folder: str | None, gibibytes: float) -> DiskStore:
    parent = Path(folder) if folder else cache_dir()
    try:
        return DiskStore(parent, int(gibibytes * 2**30))
    except OSError as error:
        raise SetupError(
            f"KV cannot be offloaded to {parent}: {error}. Give another --kv-offloading-dir."
        ) from error


def task_request(task_id: str, prefix: list[int]) -> Request:
    """It computes a task's prefix ahead of all others, and keeps its blocks for good."""
    request = Request(f"task {task_id}", prefix, max_tokens=0, search=Draws(), is_pinned=True)
    request.priority, request.allows_remote_prefill = -sys.maxsize, False
    return request


def pin_task(engine: Engine, task_id: str, prefixes: list[list[int]], context: int) -> None:
    """For an engine that has no other requests."""
    for prefix in filter(None, prefixes):
        if len(prefix) >= min(context, engine.kv_cache.max_tokens()):
            raise SetupError(
                f"The task prompt {task_id!r} has {len(prefix):,} tokens, which leaves no room "
                "in the context or the KV pool. Shorten it, or raise --kv-cache-memory-bytes."
            )
        engine.submit(task_request(task_id, prefix))
        while engine.has_requests:
            match engine.step():
                case [Ended(error=RequestError() as error)]:
                    raise SetupError(f"The task prompt {task_id!r} failed: {error.message}")
            if engine.is_blocked:
                time.sleep(_LOAD_POLL_SECONDS)


def open_drafter(
    settings: DecoderSettings,
    runner: Runner,
    text: TextModel,
    kv_cache: KvCacheManager,
    vocab_size: int,
    context: int,
) -> HeadDrafter | DraftModel | None:
    """The one that all requests share."""
    if runner.info.has_draft_head:
        return HeadDrafter(cast(DraftingRunner, runner), kv_cache, vocab_size)
    is_given = settings.spec_model and Path(settings.spec_model, HEAD_FILE).exists()
    if is_given or settings.spec_method in ("mtp", "eagle3"):
        raise SetupError(
            "There is no draft head to use. It takes a checkpoint or --spec-model that has one, "
            "--spec-method auto, mtp or eagle3, the paged runner and no pipeline."
        )
    return _open_draft_model(settings, text, kv_cache, vocab_size, context)


def _open_draft_model(
    settings: DecoderSettings,
    text: TextModel,
    target: KvCacheManager,
    vocab_size: int,
    context: int,
) -> DraftModel | None:
    if settings.spec_model is None:
        return None
    folder = Path(settings.spec_model)
    manifest = Manifest.read(folder)
    draft_settings = DecoderSettings(
        threads=settings.threads,
        spec_method="none",
        kv_cache_memory_bytes=target.layout.budget_bytes,
        packed_cache_size=settings.packed_cache_size,
    )
    ours = text.tokenizer
    theirs = TextModel.load(folder, draft_settings, manifest.eos_token_ids).tokenizer
    runner = open_runner(folder, manifest, draft_settings)
    if min(theirs.vocab_size, runner.info.num_logits) < vocab_size or any(
        ours.token_bytes(each) != theirs.token_bytes(each) for each in range(vocab_size)
    ):
        raise SetupError(
            f"--spec-model {manifest.model_id} has another vocabulary than the model it would "
            "draft for. Choose one of the same family."
        )
    # Its pool holds as many contexts as the target's, so that every sequence can have drafts.
    num_contexts = target.layout.budget_bytes / target.peak_bytes(context)
    budget = math.ceil(num_contexts * runner.kv.layout.peak_bytes(context, CATCH_UP_TOKENS))
    kv_cache = KvCacheManager(runner.kv, CachePolicy(step_tokens=CATCH_UP_TOKENS), budget)
    return DraftModel(runner, kv_cache, vocab_size, manifest.context_length)
