"""Converts a folder or a hub model once, as a checkpoint or as an ONNX graph.

The converters are imported only when there is converting to do, to keep a warm start quick.
"""

from pathlib import Path

from despina.convert.cache import cached
from despina.convert.description import describe, tokenizer_source
from despina.convert.embedding.modules import MODULES_FILE
from despina.convert.repository import (
    Prepared,
    PreparedModel,
    open_prepared,
    write_decoder,
    write_embedder,
    write_logits,
)
from despina.errors import SetupError, quoted
from despina.formats.manifest import FORMAT_VERSION, Header
from despina.protocol.tensors import logits_name, triton_name
from despina.sources.gguf import GgufSource
from despina.sources.locate import open_source
from despina.sources.settings import SourceSettings
from despina.sources.source import Source

_CHECKPOINT_FILES = {"model.safetensors", "model.safetensors.index.json"}


def refuse_options(settings: SourceSettings, names: list[str], reason: str) -> None:
    for name in names:
        if getattr(settings, name):
            raise SetupError(f"--{name.replace('_', '-')} cannot be applied: {reason}")


def require_decoder(prepared: Prepared, model: str) -> PreparedModel:
    if not isinstance(prepared, PreparedModel):
        raise SetupError(f"{model} is an embedding model. Name one that writes text.")
    return prepared


def convert(model: str, settings: SourceSettings) -> Prepared:
    source = open_source(model, settings)
    reason = f"{source.origin} is not a Triton repository. Leave that out."
    refuse_options(settings, ["logits_model"], reason)
    is_checkpoint = _is_checkpoint(source, settings)
    if is_checkpoint and settings.quantization == "auto":
        settings = settings.model_copy(update={"quantization": "int8"})
    if not is_checkpoint:
        reason = f"{source.origin} is an ONNX graph, which no config can change. Leave that out."
        refuse_options(settings, ["hf_overrides"], reason)
    tokenizer = tokenizer_source(source, settings)
    # A folder's name may be one that Triton cannot take, and --served-model-name comes later.
    model_id = source.name.lstrip(".")[:100] if source.name != model else model
    build = _build_checkpoint if is_checkpoint else _build_imported
    repository = cached(
        model_id,
        [
            source.origin,
            tokenizer.origin,
            settings.quantization,
            settings.onnx_file,
            settings.hf_overrides,
        ],
        source.version + tokenizer.version,
        lambda folder: build(source, settings, model_id, folder),
    )
    source.remember()
    tokenizer.remember()
    return open_prepared(repository / triton_name(model_id))


def _is_checkpoint(source: Source, settings: SourceSettings) -> bool:
    """False for ONNX files. Anything else is refused here, before it is downloaded."""
    if isinstance(source, GgufSource):
        refuse_options(settings, ["onnx_file"], f"{source.origin} is GGUF. Leave that out.")
        return True
    if MODULES_FILE in source.files:
        return False  # An embedding model, whose checkpoint we cannot read.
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


def _build_checkpoint(
    source: Source, settings: SourceSettings, model_id: str, repository: Path
) -> None:
    from despina.convert.checkpoint import convert_checkpoint

    convert_checkpoint(source, settings, model_id, repository)


def _build_imported(
    source: Source, settings: SourceSettings, model_id: str, repository: Path
) -> None:
    from despina.convert.embedding.importer import import_encoder, is_encoder
    from despina.convert.imported.importer import import_graph

    if is_encoder(source, settings):
        header = Header(format_version=FORMAT_VERSION, kind="embedder", model_id=model_id)
        import_encoder(source, settings, write_embedder(repository, header, {}))
        return
    facts = import_graph(source, settings, write_logits(repository, logits_name(model_id)))
    write_decoder(repository, describe(source, settings, facts, model_id))
