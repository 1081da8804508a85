"""Tells what kind of thing MODEL is, and sends it down the right path.

The converters are imported only when there is converting to do, to keep a warm start quick.
"""

import logging
from pathlib import Path

from despina.convert.cache import cached
from despina.convert.description import describe, tokenizer_source
from despina.convert.embedding.modules import MODULES_FILE
from despina.convert.repository import (
    Prepared,
    PreparedModel,
    copy_model,
    open_prepared,
    write_decoder,
    write_embedder,
    write_logits,
)
from despina.convert.templates import CONFIG_FILE
from despina.errors import SetupError, quoted
from despina.formats.manifest import FORMAT_VERSION, GRAPH_FILE, MANIFEST_FILE, Header
from despina.protocol.tensors import logits_name, triton_name
from despina.settings import DecoderSettings
from despina.sources.files import explained_disk_errors
from despina.sources.settings import SourceSettings
from despina.sources.source import Source, local_path, open_source

_log = logging.getLogger(__name__)

_CHECKPOINT_FILES = {"model.safetensors", "model.safetensors.index.json"}
#: Either of these makes a folder a Triton model, and its parent a Triton repository.
_TRITON_SIGNS = (CONFIG_FILE, f"[0-9]*/{GRAPH_FILE}")


def prepare(model: str, settings: SourceSettings) -> Prepared:
    """MODEL as a model repository, downloaded and converted only if that was not done before."""
    with explained_disk_errors(Path(model), "name another model"):
        path = local_path(model)
        if path and path.is_file():
            return _convert(model, _settings_for_file(path, settings))
        if path is None or settings.onnx_file or (path / "config.json").exists():
            return _convert(model, settings)
        if decoders := _stored_decoders(path):
            return _open_stored(decoders, settings)
        if any(any(path.glob(sign)) or any(path.glob(f"*/{sign}")) for sign in _TRITON_SIGNS):
            from despina.convert import imported

            return imported.prepare_triton(path, settings)
        return _convert(model, settings)


def prepare_decoder(model: str, settings: SourceSettings) -> PreparedModel:
    """Like `prepare`, where only a model that writes text will do."""
    prepared = prepare(model, settings)
    if not isinstance(prepared, PreparedModel):
        raise SetupError(f"{model} is an embedding model. Name one that writes text.")
    return prepared


def write_repository(
    model: str,
    settings: SourceSettings,
    out: Path,
    model_id: str | None = None,
    decoder_settings: DecoderSettings | None = None,
) -> Prepared:
    """Writes MODEL into the repository `out`, leaving the other models there as they are."""
    prepared = prepare(model, settings)
    decoder_settings = decoder_settings or DecoderSettings()
    return copy_model(prepared, out.absolute(), model_id or prepared.model_id, decoder_settings)


def default_model_id(model: str) -> str:
    """The hub id, a stored model's own id, or the folder's name. It converts nothing."""
    with explained_disk_errors(Path(model), "name another model"):
        path = local_path(model)
        if path is None:
            return model
        if path.is_file():
            return path.parent.name
        decoders = [] if (path / "config.json").exists() else _stored_decoders(path)
        return open_prepared(decoders[0]).model_id if len(decoders) == 1 else path.name


def _settings_for_file(path: Path, settings: SourceSettings) -> SourceSettings:
    if path.suffix != ".onnx":
        raise SetupError(
            f"{path} is not an ONNX file. Give the folder of a safetensors checkpoint, an ONNX "
            "file or a hub id."
        )
    if settings.onnx_file not in (None, path.name):
        raise SetupError(f"{path} is already one ONNX file. Leave out --onnx-file.")
    return settings.model_copy(update={"onnx_file": path.name})


def _stored_decoders(path: Path) -> list[Path]:
    """`path` may be a converted repository, or one decoder in it."""
    manifests = [*path.glob(f"1/{MANIFEST_FILE}"), *path.glob(f"[!.]*/1/{MANIFEST_FILE}")]
    return sorted(manifest.parents[1] for manifest in manifests)


def _open_stored(decoders: list[Path], settings: SourceSettings) -> Prepared:
    if len(decoders) > 1:
        names = ", ".join(decoder.name for decoder in decoders)
        raise SetupError(
            f"{decoders[0].parent} holds several models ({names}). Name one, such as {decoders[0]}."
        )
    prepared = open_prepared(decoders[0].resolve())
    for name in prepared.companions:
        if not (needed := prepared.repository / name).is_dir():
            raise SetupError(f"{decoders[0]} needs {needed} beside it. Copy the whole repository.")
    if isinstance(prepared, PreparedModel) and prepared.foreign_model:
        from despina.convert import imported

        return imported.prepare_attached(prepared, settings)
    reason = f"{decoders[0]} is already converted. Convert its source again, or leave that out."
    _refuse_options(settings, ["revision", "tokenizer", "logits_model", "hf_overrides"], reason)
    if settings.quantization not in ("auto", prepared.quantization):
        raise SetupError(f"--quantization {settings.quantization} cannot be applied: {reason}")
    return prepared


def _refuse_options(settings: SourceSettings, names: list[str], reason: str) -> None:
    for name in names:
        if getattr(settings, name):
            raise SetupError(f"--{name.replace('_', '-')} cannot be applied: {reason}")


def _convert(model: str, settings: SourceSettings) -> Prepared:
    source = open_source(model, settings)
    reason = f"{source.origin} is not a Triton repository. Leave that out."
    _refuse_options(settings, ["logits_model"], reason)
    is_checkpoint = _is_checkpoint(source, settings)
    if is_checkpoint and settings.quantization == "auto":
        settings = settings.model_copy(update={"quantization": "int8"})
    if not is_checkpoint:
        reason = f"{source.origin} is an ONNX graph, which no config can change. Leave that out."
        _refuse_options(settings, ["hf_overrides"], reason)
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
    elif ".gguf" in suffixes:
        problem = "has only GGUF files. Give the safetensors checkpoint they were made from."
    else:
        problem = "has no weights. Give a folder or hub id with safetensors or ONNX files."
    raise SetupError(f"{source.origin} {problem}")


def _build_checkpoint(
    source: Source, settings: SourceSettings, model_id: str, repository: Path
) -> None:
    from despina.convert.checkpoint import convert_checkpoint

    convert_checkpoint(source, settings, model_id, repository)


def _build_imported(
    source: Source, settings: SourceSettings, model_id: str, repository: Path
) -> None:
    from despina.convert import imported
    from despina.convert.embedding.importer import import_encoder, is_encoder

    if is_encoder(source, settings):
        header = Header(format_version=FORMAT_VERSION, kind="embedder", model_id=model_id)
        import_encoder(source, settings, write_embedder(repository, header, {}))
        return
    facts = imported.import_graph(source, settings, write_logits(repository, logits_name(model_id)))
    write_decoder(repository, describe(source, settings, facts, model_id))
