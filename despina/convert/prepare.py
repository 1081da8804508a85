"""Tells what kind of thing MODEL is, and sends it down the right path."""

from pathlib import Path

from despina.convert.contents import is_converted, triton_models_at
from despina.convert.conversion import convert, refuse_options, require_decoder
from despina.convert.repository import Prepared, PreparedModel, copy_model, open_prepared
from despina.errors import SetupError
from despina.formats.tasks import Task
from despina.protocol.model_names import canonical_name
from despina.settings import DecoderSettings
from despina.sources.files import explained_disk_errors
from despina.sources.gguf import is_gguf, model_name
from despina.sources.locate import local_path
from despina.sources.settings import SourceSettings

#: The value of `--convert` that a stored model of each task already fulfils.
_CONVERSIONS = {Task.EMBED: "embed", Task.SCORE: "classify", Task.CLASSIFY: "classify"}


def prepare(model: str, settings: SourceSettings, must_fit: bool = False) -> Prepared:
    """MODEL as a model repository, downloaded and converted only if that was not done before.

    With `must_fit`, a model that this machine's memory cannot hold is refused before either.
    """
    with explained_disk_errors(Path(model), "name another model"):
        path = local_path(model)
        if path and path.is_file() and not is_gguf(path):
            settings = _settings_for_file(path, settings)
        if not path or settings.onnx_file or not (models := _triton_models(path)):
            return convert(model, settings, must_fit)
        if decoders := list(filter(is_converted, models)):
            return _open_stored(decoders, settings)
        from despina.convert import existing

        return existing.prepare_triton(path, settings)


def prepare_decoder(model: str, settings: SourceSettings) -> PreparedModel:
    """Like `prepare`, where only a model that writes text will do."""
    return require_decoder(prepare(model, settings), model)


def write_repository(
    model: str,
    settings: SourceSettings,
    out: Path,
    model_id: str | None = None,
    decoder_settings: DecoderSettings | None = None,
) -> Prepared:
    """Adds MODEL to the repository `out` as its next version, and changes nothing that is there."""
    prepared = prepare(model, settings)
    decoder_settings = decoder_settings or DecoderSettings()
    return copy_model(prepared, out.absolute(), model_id or prepared.model_id, decoder_settings)


def default_model_id(model: str) -> str:
    """The hub id, a stored model's own id, or the folder's name. It converts nothing."""
    with explained_disk_errors(Path(model), "name another model"):
        path = local_path(model)
        if path is None:
            return canonical_name(model)
        if path.is_file():
            return model_name(path) if is_gguf(path) else path.parent.name
        decoders = list(filter(is_converted, _triton_models(path)))
        return open_prepared(decoders[0]).model_id if len(decoders) == 1 else path.name


def _settings_for_file(path: Path, settings: SourceSettings) -> SourceSettings:
    if path.suffix != ".onnx":
        raise SetupError(
            f"{path} is neither an ONNX nor a GGUF file. Give the folder of a safetensors "
            "checkpoint, one of those files or a hub id."
        )
    if settings.onnx_file not in (None, path.name):
        raise SetupError(f"{path} is already one ONNX file. Leave out --onnx-file.")
    return settings.model_copy(update={"onnx_file": path.name})


def _triton_models(path: Path) -> list[Path]:
    return [] if (path / "config.json").exists() else triton_models_at(path)


def _open_stored(decoders: list[Path], settings: SourceSettings) -> Prepared:
    if len(decoders) > 1:
        names = ", ".join(decoder.name for decoder in decoders)
        raise SetupError(
            f"{decoders[0].parent} holds several models ({names}). Name one, such as {decoders[0]}."
        )
    prepared = open_prepared(decoders[0].resolve())
    if isinstance(prepared, PreparedModel) and prepared.foreign_model:
        from despina.convert import existing

        return existing.prepare_attached(prepared, settings)
    reason = f"{decoders[0]} is already converted. Convert its source again, or leave that out."
    refuse_options(settings, ["revision", "tokenizer", "logits_model", "hf_overrides"], reason)
    if settings.convert != _CONVERSIONS.get(prepared.manifest.task):
        refuse_options(settings, ["convert"], reason)
    if settings.quantization not in ("auto", prepared.quantization):
        raise SetupError(f"--quantization {settings.quantization} cannot be applied: {reason}")
    return prepared
