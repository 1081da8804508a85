"""Opens a stored model: its text layer, runner and engine, and the limits that follow."""

import logging
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from despina.engine.engine import Engine
from despina.engine.request import Drafter
from despina.errors import SetupError
from despina.formats.manifest import Manifest, companion_folder
from despina.formats.tasks import Task
from despina.machine import release_free_memory
from despina.protocol.calls import PROTOCOL_VERSION
from despina.protocol.replies import Description
from despina.protocol.tensors import vision_name
from despina.runners import open_runner
from despina.runners.interface import PortableKv, Runner
from despina.runners.stock import RunnableGraph
from despina.serving.defaults import default_system_prompt, describe_sampling, sampling_defaults
from despina.serving.engines import build_engine, open_connectors, open_drafter, pin_task
from despina.serving.self_tests import needs_isolation
from despina.settings import DecoderSettings
from despina.speech.transcriber import SpeechModel
from despina.text import TextModel

if TYPE_CHECKING:
    from despina.media.intake import MediaIntake

logger = logging.getLogger(__name__)

# A tokenizer may have been given a few tokens, such as padding, that its model never learned.
_MAX_TOKENS_WITHOUT_LOGITS = 64


@dataclass(frozen=True, slots=True)
class Model:
    """Everything but the engine is read-only, and safe to use from any thread."""

    settings: DecoderSettings
    description: Description
    runner: Runner
    text: TextModel
    engine: Engine
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, Any]
    default_system_prompt: str | None
    #: For each task, the tokens that its chats and its raw prompts begin with.
    task_prefixes: dict[str, list[list[int]]]
    #: A draft head or a draft model.
    drafter: Drafter | None
    #: None on a runner whose blocks cannot be sent to another decoder.
    portable_kv: PortableKv | None
    #: None for a model that reads only text.
    media: "MediaIntake | None"
    #: What to tell the sender of a prompt that is too long.
    overflow_cure: str
    #: Set for a model that transcribes, which then does nothing else.
    speech: SpeechModel | None


def open_model(
    folder: Path, settings: DecoderSettings, remote: RunnableGraph | None = None
) -> Model:
    manifest = Manifest.read(folder)
    settings.check_against(manifest)
    if manifest.skipped_towers:
        logger.warning(
            "%s is served without its %s weights.",
            manifest.model_id,
            " and ".join(manifest.skipped_towers),
        )
    defaults = sampling_defaults(manifest, settings)
    text = open_text(folder, manifest, settings)
    # This holds the GIL for a while: better beside the runner's loading than beside a stream.
    warm_up = threading.Thread(target=text.warm_up, name="warm-up")
    warm_up.start()
    runner = open_runner(folder, manifest, settings, remote)
    info = runner.info
    vocab_size = min(text.tokenizer.vocab_size, info.num_logits)
    _check_vocabulary(text.tokenizer.vocab_size, info.num_logits)
    if manifest.task is Task.TRANSCRIBE:  # Some of its tokenizers lack the timestamps.
        vocab_size = info.num_logits

    media = None
    if manifest.vision and info.takes_embeds:
        from despina.media.intake import MediaIntake  # It brings in Pillow.

        towers = companion_folder(folder, vision_name(manifest.model_id))
        media = MediaIntake(manifest.vision, text.tokenizer, settings, towers)
    elif settings.mm_processor_kwargs:
        logger.warning("--mm-processor-kwargs has no effect, since this model reads only text.")

    portable_kv = runner.portable_kv()
    if settings.enable_sleep_mode and info.is_remote:
        raise SetupError("--enable-sleep-mode cannot free the weights of the bls runner's model.")
    is_isolated = settings.batch_invariant and needs_isolation(runner, manifest, vocab_size)
    max_joint_tokens = manifest.vision.max_joint_tokens if manifest.vision else 0
    engine = build_engine(runner, settings, vocab_size, is_isolated, max_joint_tokens)
    engine.kv_cache.loads.connectors = open_connectors(
        settings, manifest.model_id, engine, portable_kv, media.towers.values() if media else ()
    )
    task_prefixes = {task: text.task_prefixes(each) for task, each in settings.task_prompts.items()}
    if task_prefixes and info.is_remote:
        raise SetupError("--task-prompts are built at load, which the bls runner cannot do.")
    for task_id, prefixes in task_prefixes.items():
        pin_task(engine, task_id, prefixes, manifest.context_length)

    max_model_len = _max_model_len(settings, manifest, engine.kv_cache.max_tokens())
    description = Description(
        kind="description",
        protocol_version=PROTOCOL_VERSION,
        model_id=manifest.model_id,
        task=manifest.task,
        adapters=list(info.adapters),
        task_ids=list(task_prefixes),
        runner=info.name,
        quantization=manifest.quantization,
        kv_cache_dtype=info.kv_cache_dtype,
        stage_layers=list(info.stage_layers),
        weights_bytes=info.weights_bytes,
        kv_cache_bytes=runner.kv.layout.budget_bytes,
        vocab_size=vocab_size,
        max_model_len=max_model_len,
        max_output_tokens=settings.max_output_tokens or max_model_len,
        max_num_seqs=settings.max_num_seqs,
        max_queue_depth=settings.max_queue_depth,
        max_logprobs=vocab_size if settings.max_logprobs == -1 else settings.max_logprobs,
        max_images=settings.max_images if media else None,
        can_hear=bool(media and "audio" in media.towers),
        model_type=manifest.model_type,
        has_chat_template=text.has_chat_template,
        can_think=text.can_think,
        can_infill=text.can_infill,
        chat_formats=text.describe_formats(),
        default_sampling=describe_sampling(defaults),
        has_hidden_states=info.hidden_size is not None,
        batch_invariant=settings.batch_invariant,
    )
    drafter = open_drafter(settings, runner, text, engine.kv_cache, vocab_size, max_model_len)
    speech = None
    if manifest.task is Task.TRANSCRIBE:
        if max_model_len < manifest.context_length:
            raise SetupError("The KV pool cannot hold one window. Raise --kv-cache-memory-bytes.")
        speech = SpeechModel(
            folder, settings, text.tokenizer, range(info.text_start, max_model_len)
        )
        description.weights_bytes += speech.weights_bytes
    warm_up.join()
    release_free_memory()  # Reading a tokenizer and a graph leaves tens of megabytes.
    return Model(
        settings,
        description,
        runner,
        text,
        engine,
        frozenset(each for each in manifest.eos_token_ids if each < vocab_size),
        defaults,
        default_system_prompt(manifest, settings),
        task_prefixes,
        drafter,
        portable_kv,
        media,
        _overflow_cure(settings, manifest, max_model_len),
        speech,
    )


def open_text(folder: Path, manifest: Manifest, settings: DecoderSettings) -> TextModel:
    marker_id = manifest.vision.marker_id if manifest.vision else None
    return TextModel.load(folder, settings, manifest.eos_token_ids, marker_id, manifest.model_type)


def _overflow_cure(settings: DecoderSettings, manifest: Manifest, max_model_len: int) -> str:
    if max_model_len < (settings.max_model_len or manifest.context_length):
        return "Shorten it, or raise --kv-cache-memory-bytes."
    if max_model_len < (longest := manifest.long_context_length or manifest.context_length):
        return f"Shorten it, or raise --max-model-len, which may be up to {longest:,}."
    return "Shorten it."


def _check_vocabulary(num_tokens: int, num_logits: int) -> None:
    if num_tokens - num_logits > _MAX_TOKENS_WITHOUT_LOGITS:
        raise SetupError(
            f"The tokenizer has {num_tokens:,} tokens, but the model has logits for only "
            f"{num_logits:,}. Give the model's own tokenizer with --tokenizer."
        )


def _max_model_len(settings: DecoderSettings, manifest: Manifest, pool_tokens: int) -> int:
    wanted = settings.max_model_len or manifest.context_length
    if wanted <= pool_tokens:
        return wanted
    problem = f"The KV pool holds {pool_tokens:,} tokens, less than a context of {wanted:,}."
    if settings.max_model_len or not pool_tokens:
        raise SetupError(f"{problem} Raise --kv-cache-memory-bytes, or lower --max-model-len.")
    logger.warning("%s That is now the limit; --kv-cache-memory-bytes raises it.", problem)
    return pool_tokens
