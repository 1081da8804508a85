"""Recognises a model that does not generate, and writes its encoder's version folder."""

import logging
import posixpath
from pathlib import Path
from typing import NamedTuple

from despina.convert.embedding.importer import gives_vectors, import_encoder
from despina.convert.embedding.labels import LABEL_KEYS, Labels, is_classifier, read_labels
from despina.convert.embedding.modules import MODULES_FILE, Recipe, read_recipe, unimplemented
from despina.convert.embedding.tokens import pair_format, write_tokenizer
from despina.convert.imported.files import choose_graph
from despina.errors import SetupError, quoted
from despina.formats.embedding import HEAD_FOLDER, EncoderFormat
from despina.models.architecture import read_encoder
from despina.models.config import Config
from despina.models.encoder import Encoder, write_head
from despina.models.encoders import ENCODERS
from despina.models.graph import Module
from despina.models.layers.containers import Linear, Sequential
from despina.models.layers.labels import LogOdds
from despina.models.layers.mlp import Activate
from despina.models.readers.checkpoint import Checkpoint
from despina.models.readers.safetensors import read_tensors
from despina.models.readers.tensors import Tensor
from despina.sources.files import read_json_object
from despina.sources.settings import SourceSettings
from despina.sources.source import FolderSource, Source

_log = logging.getLogger(__name__)

_FALLBACK_CONTEXT_LENGTH = 512
#: Transformers writes 1e30 for a tokenizer without a limit.
_LONGEST_REAL_LIMIT = 2**24
_TORCH_ACTIVATIONS: dict[str, Module] = {
    "Identity": Sequential(),
    "Tanh": Activate("tanh"),
    "ReLU": Activate("relu"),
    "GELU": Activate("gelu"),
    "SiLU": Activate("silu"),
}


class _Body(NamedTuple):
    """A graph that has been written, and what is to follow its pooling."""

    form: EncoderFormat
    head: list[Module]
    tensors: dict[str, Tensor]


def is_encoder(source: Source, settings: SourceSettings, is_checkpoint: bool) -> bool:
    config = _config(source, settings)
    if settings.convert != "auto" or MODULES_FILE in source.files or is_classifier(config):
        return True
    return (
        str(config.get("model_type")) in ENCODERS
        if is_checkpoint
        else gives_vectors(source, settings)
    )


def convert_encoder(
    source: Source, checkpoint: Checkpoint | None, settings: SourceSettings, folder: Path
) -> EncoderFormat:
    # Everything that can be refused from the small files is, before the weights are downloaded.
    config, recipe = _config(source, settings), read_recipe(source)
    encoder = _choose_encoder(source, settings) if checkpoint else None
    graph_name = "" if encoder else choose_graph(source, settings.onnx_file)
    model_type = str(config.get("model_type", ""))
    tokenizer = write_tokenizer(source, settings, posixpath.dirname(graph_name), model_type, folder)
    labels = read_labels(config, settings, recipe, tokenizer, source.origin)
    pair = pair_format(folder, tokenizer, config, recipe, source.origin) if labels else None
    dense, dense_tensors = ([], {}) if labels else _dense_modules(source, recipe)
    if checkpoint and encoder:
        body = _convert_checkpoint(encoder, checkpoint, settings, labels, folder)
    else:
        body = _Body(
            import_encoder(source, settings, graph_name, recipe, bool(labels), folder), [], {}
        )

    form = body.form
    form.context_length = _context_length(form.context_length, recipe, folder)
    form.prefix, form.lowercases, form.model_type = recipe.prefix, recipe.lowercases, model_type
    if not labels:
        form.pooling = form.pooling and (recipe.pooling or form.pooling)
        form.dimensions, form.normalize = recipe.dimensions, recipe.normalize
    # A graph that pools has already been through the Dense modules.
    if head := [*body.head, *dense] if form.pooling else []:
        form.head_width = write_head(
            Sequential(*head),
            form.pooled_width,
            body.tensors | dense_tensors,
            source.origin,
            folder / HEAD_FOLDER,
        )
    if labels:
        form.labels, form.pair = labels.named(form.vector_length), pair
        form.activation, form.normalize = labels.activation(form.vector_length), labels.is_activated
    return form


def _config(source: Source, settings: SourceSettings) -> Config:
    return source.read_json("config.json") | (settings.hf_overrides or {})


def _choose_encoder(source: Source, settings: SourceSettings) -> Encoder | None:
    """None where the checkpoint will not do, and an export beside it is to be served instead."""
    overrides = {k: v for k, v in (settings.hf_overrides or {}).items() if k not in LABEL_KEYS}
    try:
        if settings.quantization == "int4":
            raise SetupError(
                f"--quantization int4 cannot be applied, because {source.origin} does not "
                "generate. It would be no faster than int8, and less exact. Leave it out."
            )
        return read_encoder(source.read_json("config.json"), source.origin, overrides)
    except SetupError as error:
        if settings.hf_overrides or not any(name.endswith(".onnx") for name in source.files):
            raise
        _log.info("Using the ONNX export, and not the checkpoint. %s", error)
        return None


def _convert_checkpoint(
    encoder: Encoder,
    checkpoint: Checkpoint,
    settings: SourceSettings,
    labels: Labels | None,
    folder: Path,
) -> _Body:
    source = checkpoint.source
    quantization = "none" if settings.quantization == "none" else checkpoint.quantization or "int8"
    head = _label_modules(encoder, labels, source.origin) if labels else []
    _log.info("Converting %s (quantization: %s). This is done once.", source.name, quantization)
    stored = checkpoint.read_tensors()
    encoder.write(stored, source.origin, quantization != "none", folder)
    form = EncoderFormat(
        quantization=quantization,
        context_length=encoder.context_length,
        is_packed=True,
        width=encoder.hidden_size,
        pooling=[encoder.classifier_pooling if labels or encoder.decoder else "MEAN"],
        normalize=True,
    )
    return _Body(form, head, encoder.naming.text_model(stored))


def _label_modules(encoder: Encoder, labels: Labels, origin: str) -> list[Module]:
    if not labels.token_ids:
        return [encoder.classifier(len(labels.names))]
    if not encoder.decoder or not all(0 <= each < encoder.vocab_size for each in labels.token_ids):
        raise SetupError(
            f"{origin} cannot be scored by the logits of the tokens {list(labels.token_ids)}. That "
            "takes a model that writes text, and tokens of its own vocabulary."
        )
    return [encoder.token_logits(labels.token_ids), *[LogOdds()] * labels.takes_log_odds]


def _dense_modules(source: Source, recipe: Recipe) -> tuple[list[Module], dict[str, Tensor]]:
    modules: list[Module] = []
    tensors: dict[str, Tensor] = {}
    for path, dense in recipe.dense.items():
        function = dense.activation_function.rpartition(".")[2]
        if function not in _TORCH_ACTIVATIONS:
            raise unimplemented(source, f"a Dense module with the activation {quoted(function)}")
        if (file := f"{path}/model.safetensors") not in source.files:
            raise SetupError(
                f"{source.origin} has no {quoted(file)}, and loading pickled weights can run any "
                "code. Save it again: SentenceTransformer(MODEL).save(FOLDER)."
            )
        modules += [Linear(f"{path}.linear", dense.out_features, dense.bias)]
        modules += [_TORCH_ACTIVATIONS[function]]
        stored = read_tensors(FolderSource(source.path(file).parent))
        tensors |= {f"{path}.{name}": tensor for name, tensor in stored.items()}
    return modules, tensors


def _context_length(positions: int, recipe: Recipe, folder: Path) -> int:
    """As in sentence-transformers, its own limit stands before the tokenizer's."""
    config = folder / "tokenizer_config.json"
    stated = recipe.max_length or (
        read_json_object(config).get("model_max_length") if config.exists() else None
    )
    limits = [n for n in (positions, stated) if isinstance(n, int) and 0 < n <= _LONGEST_REAL_LIMIT]
    return min(limits, default=_FALLBACK_CONTEXT_LENGTH)
