"""Converts a folder or a hub model once, as a checkpoint or as an ONNX graph.

The converters are imported only when there is converting to do, to keep a warm start quick.
"""

from contextlib import suppress
from pathlib import Path

from despina.convert.cache import Provenance, cached
from despina.convert.description import tokenizer_source
from despina.convert.repository import Prepared, PreparedModel, open_prepared
from despina.errors import SetupError
from despina.protocol.tensors import triton_name
from despina.sources.gguf import GgufSource
from despina.sources.locate import is_on_hub, local_path, open_source
from despina.sources.settings import SourceSettings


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
    if isinstance(source, GgufSource):
        refuse_options(settings, ["onnx_file"], f"{source.origin} is GGUF. Leave that out.")
    # An encoder's export may be served in the checkpoint's place, and auto leaves that as it is.
    has_export = any(name.endswith(".onnx") for name in source.files)
    if settings.quantization == "auto" and not has_export:
        settings = settings.model_copy(update={"quantization": "int8"})
    tokenizer = tokenizer_source(source, settings)
    # A folder's name may be one that Triton cannot take, and --served-model-name comes later.
    model_id = source.name.lstrip(".")[:100] if local_path(model) else source.name

    def build_entry(repository: Path) -> None:
        from despina.convert.build import build

        build(source, settings, model_id, must_fit, repository)

    options = [settings.quantization, settings.onnx_file, settings.hf_overrides, settings.convert]
    version = source.version + tokenizer.version
    repository = cached(model_id, [source.origin, tokenizer.origin, *options], version, build_entry)
    source.remember()
    tokenizer.remember()
    if is_on_hub(model) and not Provenance.read(repository):
        with suppress(OSError):  # A read-only cache still serves.
            Provenance.of(model_id, model, settings, is_pulled=False).write(repository)
    return open_prepared(repository / triton_name(model_id))
