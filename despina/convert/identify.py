"""Says what a model is, from its config or its file's header, and refuses what cannot be served.

No weights are downloaded for this, but for those inside an ONNX graph, which has no header.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from despina.convert.embedding.importer import gives_vectors
from despina.convert.embedding.labels import LABEL_KEYS, Labels, is_classifier, read_labels
from despina.convert.embedding.modules import MODULES_FILE, read_recipe
from despina.convert.imported.files import choose_graph
from despina.convert.speech import read_whisper
from despina.errors import SetupError, quoted
from despina.formats.tasks import Task
from despina.models.architecture import read_architecture, read_encoder
from despina.models.config import Config
from despina.models.decoder import Decoder
from despina.models.encoder import Encoder
from despina.models.encoders import ENCODERS
from despina.models.readers.checkpoint import Checkpoint, open_checkpoint
from despina.models.towers import Vision, read_vision
from despina.sources.gguf import GgufSource
from despina.sources.settings import SourceSettings
from despina.sources.source import Source

_log = logging.getLogger(__name__)

_WRITERS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MarianMTModel")


class Identity(NamedTuple):
    #: Has config.json and the other small files, also for a GGUF model.
    source: Source
    #: With the overrides.
    config: Config
    task: Task
    labels: Labels | None
    #: The ONNX file to serve, or a checkpoint with its layers, which know their context length.
    weights: str | tuple[Checkpoint, Decoder] | tuple[Checkpoint, Encoder]
    vision: Vision | None = None


@contextmanager
def identify(source: Source, settings: SourceSettings) -> Iterator[Identity]:
    if not _is_checkpoint(source, settings):
        yield _of_export(source, settings)
        return
    with open_checkpoint(source, with_tokenizer=settings.tokenizer is None) as checkpoint:
        files, origin = checkpoint.source, source.origin
        stored = files.read_json("config.json")
        config = stored | (settings.hf_overrides or {})
        if config.get("model_type") == "whisper":
            decoder = read_whisper(files, settings, config).decoder()
            yield Identity(files, config, Task.TRANSCRIBE, None, (checkpoint, decoder))
        elif not _only_reads(files, settings, config):
            decoder = read_architecture(stored, origin, settings.hf_overrides)
            vision = read_vision(files, settings.hf_overrides)
            yield Identity(files, config, Task.GENERATE, None, (checkpoint, decoder), vision)
        elif encoder := _read_encoder(files, settings, stored):
            task, labels = read_labels(config, settings, read_recipe(files), origin)
            yield Identity(files, config, task, labels, (checkpoint, encoder))
        else:
            yield _of_export(source, settings)


def _is_checkpoint(source: Source, settings: SourceSettings) -> bool:
    """False for ONNX files. Anything else is refused."""
    suffixes = {Path(name).suffix for name in source.files}
    is_whole = {"model.safetensors", "model.safetensors.index.json"}.intersection(source.files)
    if isinstance(source, GgufSource) or (is_whole and not settings.onnx_file):
        return True
    if settings.onnx_file or ".onnx" in suffixes:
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


def _only_reads(source: Source, settings: SourceSettings, config: Config) -> bool:
    is_told = settings.convert != "auto" or MODULES_FILE in source.files
    return is_told or is_classifier(config) or str(config.get("model_type")) in ENCODERS


def _read_encoder(source: Source, settings: SourceSettings, config: Config) -> Encoder | None:
    """None where an export beside the checkpoint has to stand in for it."""
    overrides = {k: v for k, v in (settings.hf_overrides or {}).items() if k not in LABEL_KEYS}
    try:
        if settings.quantization == "int4":
            raise SetupError(
                f"--quantization int4 cannot be applied, because {source.origin} does not "
                "generate. It would be no faster than int8, and less exact. Leave it out."
            )
        return read_encoder(config, source.origin, overrides)
    except SetupError as error:
        if settings.hf_overrides or not any(name.endswith(".onnx") for name in source.files):
            raise
        _log.info("Using the ONNX export, and not the checkpoint. %s", error)
        return None


def _of_export(source: Source, settings: SourceSettings) -> Identity:
    if settings.hf_overrides:
        raise SetupError(
            f"--hf-overrides cannot be applied: {source.origin} is an ONNX graph, which no config "
            "can change. Leave that out."
        )
    config = source.read_json("config.json")
    only_reads, classes = _only_reads(source, settings, config), str(config.get("architectures"))
    is_writer = any(name in classes for name in _WRITERS)
    if is_writer and config.get("is_encoder_decoder") and not only_reads:
        raise SetupError(
            f"{source.origin} writes with an encoder and a decoder, and of such models Despina "
            "runs only Whisper, from its safetensors. Choose another model."
        )
    graph = choose_graph(source, settings.onnx_file)
    has_no_head = not is_writer and gives_vectors(source.path(graph))
    if not (only_reads or has_no_head):
        return Identity(source, config, Task.GENERATE, None, graph)
    recipe = read_recipe(source)
    if has_no_head and not recipe.pooling:
        config = {**config, "architectures": None}  # It names a head that the export has left out.
    return Identity(source, config, *read_labels(config, settings, recipe, source.origin), graph)
