"""Gets text from a logits model in a user's Triton repository, changing none of their files."""

import dataclasses
import logging
from pathlib import Path

from onnx.external_data_helper import ExternalDataInfo

from despina.convert.cache import cached
from despina.convert.conversion import convert, refuse_options, require_decoder
from despina.convert.description import DecoderFiles, GraphFacts, describe, tokenizer_source
from despina.convert.imported.context import context_length, switches_in_graph
from despina.convert.imported.files import external_tensors, load_graph
from despina.convert.imported.importer import find_hints
from despina.convert.imported.recognise import recognise
from despina.convert.imported.triton_model import TritonModel, find_logits_model, read_model
from despina.convert.repository import PreparedModel, link_model, write_decoder
from despina.convert.templates import stored_parameters
from despina.convert.versions import add_version, versions_of
from despina.errors import SetupError
from despina.formats.manifest import GRAPH_FILE
from despina.protocol.tensors import triton_name
from despina.settings import DecoderSettings
from despina.sources.files import digest, explained_disk_errors
from despina.sources.settings import SourceSettings
from despina.sources.source import FolderSource

logger = logging.getLogger(__name__)

_MODEL_CONFIG = "config.json"
#: The manifest's fields that importing the graph decides.
_OF_THE_GRAPH = {"runner", "quantization", "context_length", "long_context_length", "holds_graph"}


def add_decoder(
    repository: Path, settings: SourceSettings, model_id: str | None, decoder: DecoderSettings
) -> PreparedModel:
    """Adds a decoder, or its next version, with a packed graph or else to call the user's model."""
    with explained_disk_errors(repository, "name another repository"):
        if not repository.is_dir():
            raise SetupError(f"There is no folder {repository}. Give a Triton model repository.")
        model = find_logits_model(repository.resolve(), settings.logits_model)
        model_id = model_id or _decoder_id(model)
        hosted = (
            _host(model, model.graph, settings) if model.graph and decoder.runner != "bls" else None
        )
        packed = hosted if hosted and hosted.manifest.runner == "paged" else None
        version = add_version(
            model.folder.parent,
            lambda scratch: _write_decoder(model, settings, scratch, model_id, decoder, packed),
        )
        return PreparedModel.open(model.folder.parent / triton_name(model_id) / version)


def prepare_triton(path: Path, settings: SourceSettings) -> PreparedModel:
    """The repository's language model, in a form that our Triton can load."""
    model = find_logits_model(path, settings.logits_model)
    logger.info("Using the logits model %s.", model.folder)
    prepared = _host(model, model.graph, settings) if model.graph else _link(model, path, settings)
    return dataclasses.replace(prepared, aliases=(model.name,))


def _link(model: TritonModel, path: Path, settings: SourceSettings) -> PreparedModel:
    """A model of the Python backend, which our Triton loads as it is."""
    if model.folder == path:
        raise SetupError(
            f"{path} is one model of a Triton repository. Name the repository instead: "
            f"{path.parent} --logits-model {model.name}."
        )
    source = FolderSource(model.folder)
    tokenizer = tokenizer_source(source, settings)
    _refuse_graph_options(model, settings)

    def build(repository: Path) -> None:
        _write_decoder(model, settings, repository, _decoder_id(model), DecoderSettings())
        (repository / model.name).symlink_to(model.folder)

    identity = [source.origin, tokenizer.origin, "bls"]
    repository = cached(model.name, identity, source.version + tokenizer.version, build)
    tokenizer.remember()
    return PreparedModel.open(repository / triton_name(_decoder_id(model)) / "1")


def prepare_attached(attached: PreparedModel, settings: SourceSettings) -> PreparedModel:
    """Our Triton has no onnxruntime backend, so such a model's file is imported instead."""
    folder = attached.repository / attached.manifest.logits_model
    model = read_model(folder, str(attached.manifest.logits_version or ""))
    if settings.tokenizer or settings.logits_model not in (None, model.name):
        return prepare_triton(attached.repository, settings)
    if not (folder / model.version).is_dir():
        raise SetupError(
            f"{attached.folder} was attached to {folder / model.version}, which is gone. Run "
            "despina attach again."
        )
    if model.graph is None:
        _refuse_graph_options(model, settings)
        return attached
    stored_options = {"tokenizer": str(attached.folder)}
    if settings.quantization == "auto" and attached.manifest.holds_graph:
        stored_options["quantization"] = attached.quantization
    hosted = _host(model, model.graph, settings.model_copy(update=stored_options))
    learned = hosted.manifest.model_dump(include={*_OF_THE_GRAPH, "logits_model", "logits_version"})
    hosted = dataclasses.replace(hosted, manifest=attached.manifest.model_copy(update=learned))
    parameters = dict(sorted(stored_parameters(attached.folder).items()))

    def build(repository: Path) -> None:
        link_model(
            hosted, repository, attached.model_id, DecoderSettings.model_validate(parameters)
        )
        for version in [each for model in repository.iterdir() for each in versions_of(model)]:
            version.rename(version.with_name(attached.folder.name))

    identity = [str(attached.folder), settings.quantization]
    version = digest([str(hosted.folder), parameters])
    repository = cached(attached.model_id, identity, version, build)
    return PreparedModel.open(repository / triton_name(attached.model_id) / attached.folder.name)


def _decoder_id(model: TritonModel) -> str:
    return f"{model.name}_decoder"


def _host(model: TritonModel, graph: Path, settings: SourceSettings) -> PreparedModel:
    _require_tokenizer(model, settings)
    choice = {"onnx_file": graph.relative_to(model.folder).as_posix(), "logits_model": None}
    folder = str(model.folder)
    return require_decoder(convert(folder, settings.model_copy(update=choice)), folder)


def _write_decoder(
    model: TritonModel,
    settings: SourceSettings,
    repository: Path,
    model_id: str,
    decoder: DecoderSettings,
    packed: PreparedModel | None = None,
) -> None:
    if packed is None:
        _refuse_graph_options(model, settings)
    _require_tokenizer(model, settings)
    source = FolderSource(model.folder)
    hints = find_hints(source, model.version, settings)
    title = f"The model {model.name}"
    signature = recognise(title, model.inputs, model.outputs, hints)
    limit = signature.max_batch_size or model.max_batch_size
    switches = switches_in_graph(load_graph(model.graph), model.graph) if model.graph else ()
    facts = GraphFacts(
        "bls", "unknown", context_length(title, hints, signature, switches), model.version
    )
    description = describe(source, settings, facts, model_id)
    description.manifest.logits_model = model.name
    description.manifest.logits_version = int(model.version) if model.version else None
    if packed:
        learned = packed.manifest.model_dump(include=_OF_THE_GRAPH) | {"holds_graph": True}
        manifest = description.manifest.model_copy(update=learned)
        description = DecoderFiles(manifest, description.files | _graph_files(packed))
    # Kept for `prepare_attached`, which may need sizes that the graph leaves open.
    home = tokenizer_source(source, settings)
    if _MODEL_CONFIG in home.files:
        description.files[_MODEL_CONFIG] = home.path(_MODEL_CONFIG)
    written = write_decoder(repository, description, decoder)
    signature.model_copy(update={"max_batch_size": limit}).write(written.folder)


def _graph_files(prepared: PreparedModel) -> dict[str, Path]:
    graph = prepared.manifest.graph_path(prepared.folder)
    places = map(ExternalDataInfo, external_tensors(load_graph(graph)))
    return {GRAPH_FILE: graph} | {place.location: graph.parent / place.location for place in places}


def _require_tokenizer(model: TritonModel, settings: SourceSettings) -> None:
    places = (model.folder, model.folder / model.version)
    if not settings.tokenizer and not any((p / "tokenizer.json").exists() for p in places):
        raise SetupError(
            f"{model.name} works on token ids, and has no tokenizer.json. Add --tokenizer with the "
            "hub id or the folder of the model that it was exported from."
        )


def _refuse_graph_options(model: TritonModel, settings: SourceSettings) -> None:
    names = ["quantization", "onnx_file", "revision", "convert", "hf_overrides"]
    refuse_options(settings, names, f"Triton runs {model.name} as it is. Leave it out.")
