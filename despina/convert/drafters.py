"""Converts what `--spec-model` names: a small model, or a draft head that is published apart."""

from pathlib import Path

from despina.convert.cache import cached
from despina.convert.conversion import require_decoder
from despina.convert.prepare import prepare_decoder
from despina.convert.repository import open_prepared
from despina.formats.manifest import HEAD_FILE
from despina.protocol.tensors import triton_name
from despina.sources.files import explained_disk_errors
from despina.sources.locate import local_path, open_source
from despina.sources.settings import SourceSettings
from despina.sources.source import Source

_ASSISTANTS = ("gemma4_assistant", "gemma4_unified_assistant")


def prepare_drafter(model: str, target: SourceSettings) -> Path:
    """A decoder's version folder, or a folder that has a `HEAD_FILE`."""
    with explained_disk_errors(Path(model), "name another model"):
        path = local_path(model)
        if path and (path / HEAD_FILE).exists():
            return path
        if not path or (path / "config.json").exists():
            source = open_source(model, target.access)
            if _is_head(source):
                return _convert_head(source, quantized=target.quantization != "none")
            is_checkpoint = any(name.endswith(".safetensors") for name in source.files)
            if is_checkpoint and target.quantization == "int4":
                return _convert_to_4_bits(source)
    return prepare_decoder(model, target.access).folder


def _is_head(source: Source) -> bool:
    config = source.read_json("config.json")
    is_eagle = "draft_vocab_size" in config or "Eagle3" in str(config.get("architectures"))
    return is_eagle or config.get("model_type") in _ASSISTANTS


def _convert_head(source: Source, quantized: bool) -> Path:
    name = triton_name(source.name)

    def write(entry: Path) -> None:
        from despina.models.config import explained_config_errors
        from despina.models.heads.eagle3 import read_eagle3
        from despina.models.heads.gemma4 import read_assistant
        from despina.models.readers.safetensors import read_tensors

        config = source.read_json("config.json")
        read = read_assistant if config.get("model_type") in _ASSISTANTS else read_eagle3
        with explained_config_errors(source.origin):
            head, tensors = read(config, read_tensors(source))
        (entry / name).mkdir()
        head.write(tensors, source.origin, quantized, entry / name)

    entry = cached(name, [source.origin, HEAD_FILE, quantized], source.version, write)
    source.remember()
    return entry / name


def _convert_to_4_bits(source: Source) -> Path:
    """In an entry of its own, so that it never takes the place of a stored model of that name."""
    name = source.name.lstrip(".")[:100]

    def write(entry: Path) -> None:
        from despina.convert.build import build

        build(source, SourceSettings(quantization="int4"), name, False, entry)

    entry = cached(name, [source.origin, "drafter"], source.version, write)
    source.remember()
    return require_decoder(open_prepared(entry / triton_name(name)), source.name).folder
