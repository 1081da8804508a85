"""Builds a decoder's engines: its own, with the task prompts, and its draft model's."""

from pathlib import Path

from despina.engine.draft_model import DraftModel
from despina.engine.draws import Draws
from despina.engine.engine import Engine
from despina.engine.events import Ended
from despina.engine.request import Request
from despina.engine.scheduler import StepLimits
from despina.errors import RequestError, SetupError
from despina.formats.manifest import Manifest
from despina.kv_cache.manager import BlockManager
from despina.protocol.step import Runner, RunnerInfo
from despina.runners import open_runner
from despina.settings import DecoderSettings
from despina.text import TextModel

_DRAFT_STEP_TOKENS = 64
_DRAFT_SHARE_OF_POOL = 4


def build_engine(runner: Runner, settings: DecoderSettings, vocab_size: int) -> Engine:
    if runner.info.num_blocks < 2:
        raise SetupError("The KV pool is too small to use. Raise --kv-cache-memory-bytes.")
    blocks = BlockManager(
        runner.info.num_blocks,
        runner.info.block_size,
        caching=settings.enable_prefix_caching,
        max_sessions=settings.max_sessions,
    )
    limits = StepLimits(
        settings.max_num_seqs, settings.max_num_batched_tokens, runner.info.cheap_tokens
    )
    return Engine(runner, blocks, limits, vocab_size)


def pin_task(engine: Engine, task_id: str, prefixes: list[list[int]], context: int) -> None:
    for prefix in filter(None, prefixes):
        if len(prefix) >= min(context, engine.blocks.max_tokens):
            raise SetupError(
                f"The task prompt {task_id!r} has {len(prefix):,} tokens, which leaves no room "
                "in the context or the KV pool. Shorten it, or raise --kv-cache-memory-bytes."
            )
        engine.submit(request := Request(task_id, prefix, max_tokens=0, search=Draws()))
        while engine.num_requests:
            match engine.step():
                case [Ended(error=RequestError() as error)]:
                    raise SetupError(f"The task prompt {task_id!r} failed: {error.message}")
        engine.blocks.pin(request)


def open_draft_model(
    settings: DecoderSettings, text: TextModel, target: RunnerInfo, vocab_size: int
) -> DraftModel | None:
    if settings.spec_model is None:
        return None
    folder = Path(settings.spec_model)
    manifest = Manifest.read(folder)
    draft_settings = DecoderSettings(
        threads=settings.threads,
        kv_cache_memory_bytes=target.num_blocks * target.block_bytes // _DRAFT_SHARE_OF_POOL,
        max_num_batched_tokens=_DRAFT_STEP_TOKENS,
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
    return DraftModel(build_engine(runner, draft_settings, vocab_size), manifest.context_length)
