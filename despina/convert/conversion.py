"""Converts a folder or a hub model once, as a checkpoint or as an ONNX graph.

The converters are imported only when there is converting to do, to keep a warm start quick.
"""

from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

from despina.convert.cache import Origin, cached
from despina.convert.description import describe, tokenizer_source
from despina.convert.repository import (
    Prepared,
    PreparedModel,
    open_prepared,
    write_decoder,
    write_embedder,
    write_logits,
)
from despina.errors import SetupError, quoted
from despina.protocol.tensors import logits_name, triton_name
from despina.sources.gguf import GgufSource
from despina.sources.locate import local_path, open_source
from despina.sources.progress import Progress, report
from despina.sources.settings import SourceSettings
from despina.sources.source import Source

_CHECKPOINT_FILES = {"model.safetensors", "model.safetensors.index.json"}


def refuse_options(settings: SourceSettings, names: list[str], reason: str) -> None:
    for name in names:
        if getattr(settings, name) not in (None, {}, "auto"):
            raise SetupError(f"--{name.replace('_', '-')} cannot be applied: {reason}")


def require_decoder(prepared: Prepared, model: str) -> PreparedModel:
    if not isinstance(prepared, PreparedModel):
        raise SetupError(f"{model} is {prepared.manifest.task.noun}. Name one that writes text.")
    return prepared


def convert(model: str, settings: SourceSettings, must_fit: bool = False) -> Prepared:
    source = open_source(model, settings)
    reason = f"{source.origin} is not a Triton repository. Leave that out."
    refuse_options(settings, ["logits_model"], reason)
    is_checkpoint = _is_checkpoint(source, settings)
    # An encoder's export may be served in the checkpoint's place, and auto leaves that as it is.
    has_export = any(name.endswith(".onnx") for name in source.files)
    if settings.quantization == "auto" and not has_export:
        settings = settings.model_copy(update={"quantization": "int8"})
    if not is_checkpoint:
        reason = f"{source.origin} is an ONNX graph, which no config can change. Leave that out."
        refuse_options(settings, ["hf_overrides"], reason)
    tokenizer = tokenizer_source(source, settings)
    # A folder's name may be one that Triton cannot take, and --served-model-name comes later.
    is_on_hub = local_path(model) is None
    model_id = source.name if is_on_hub else source.name.lstrip(".")[:100]
    repository = cached(
        model_id,
        [
            source.origin,
            tokenizer.origin,
            settings.quantization,
            settings.onnx_file,
            settings.hf_overrides,
            settings.convert,
        ],
        source.version + tokenizer.version,
        lambda folder: _build(source, settings, is_checkpoint, model_id, folder, must_fit),
    )
    source.remember()
    tokenizer.remember()
    if is_on_hub and not Origin.read(repository):
        with suppress(OSError):  # A read-only cache still serves.
            Origin.of(model_id, model, settings, is_pulled=False).write(repository)
    return open_prepared(repository / triton_name(model_id))


def _is_checkpoint(source: Source, settings: SourceSettings) -> bool:
    """False for ONNX files. Anything else is refused here, before it is downloaded."""
    if isinstance(source, GgufSource):
        refuse_options(settings, ["onnx_file"], f"{source.origin} is GGUF. Leave that out.")
        return True
    suffixes = {Path(name).suffix for name in source.files}
    if settings.onnx_file is None and _CHECKPOINT_FILES.intersection(source.files):
        return True
    if settings.onnx_file is not None or ".onnx" in suffixes:
        return False
    if "adapter_config.json" in source.files:
        problem = "is a LoRA adapter. Serve its base model, and add it with --lora-modules."
    elif shard := next((name for name in source.files if name.endswith(".safetensors")), None):
        problem = (
            f"has {quoted(shard)}, but neither model.safetensors nor model.safetensors.index.json. "
            "Give a whole checkpoint in Transformers' layout."
        )
    elif suffixes & {".bin", ".pt", ".pth", ".ckpt"}:
        problem = (
            "has only pickled weights, and loading those can run any code. Save them as "
            "safetensors with Transformers' save_pretrained, or choose a copy that has them."
        )
    else:
        problem = "has no weights. Give a folder or hub id with safetensors, GGUF or ONNX files."
    raise SetupError(f"{source.origin} {problem}")


def _build(
    source: Source,
    settings: SourceSettings,
    is_checkpoint: bool,
    model_id: str,
    repository: Path,
    must_fit: bool,
) -> None:
    from despina.convert.checkpoint import convert_checkpoint
    from despina.convert.embedding.converter import convert_encoder, is_encoder
    from despina.convert.estimate import check_room
    from despina.convert.imported.importer import import_graph
    from despina.models.readers.checkpoint import open_checkpoint

    check_room(source, settings, is_checkpoint, repository, must_fit)
    report(Progress("converting"))
    has_own_tokenizer = settings.tokenizer is None
    with (
        open_checkpoint(source, has_own_tokenizer) if is_checkpoint else nullcontext() as checkpoint
    ):
        source = checkpoint.source if checkpoint else source
        if is_encoder(source, settings, is_checkpoint):
            write_embedder(
                repository, model_id, partial(convert_encoder, source, checkpoint, settings)
            )
        elif checkpoint:
            convert_checkpoint(checkpoint, settings, model_id, repository)
        else:
            facts = import_graph(source, settings, write_logits(repository, logits_name(model_id)))
            write_decoder(repository, describe(source, settings, facts, model_id))
