"""Writes the encoder's version folder, for a model that does not generate."""

import logging
import posixpath
from collections.abc import Mapping
from pathlib import Path

from despina.convert.embedding.importer import import_encoder
from despina.convert.embedding.labels import Labels
from despina.convert.embedding.modules import Recipe, read_dense, read_recipe
from despina.convert.embedding.tokens import pair_format, turn_format, write_tokenizer
from despina.formats.embedding import HEAD_FOLDER, EncoderFormat
from despina.models.config import Config
from despina.models.encoder import Encoder, write_head
from despina.models.layers.containers import Sequential
from despina.models.readers.checkpoint import Checkpoint
from despina.models.readers.tensors import Tensor
from despina.sources.files import read_json_object
from despina.sources.progress import Progress, report
from despina.sources.settings import SourceSettings
from despina.sources.source import Source

_log = logging.getLogger(__name__)

_FALLBACK_CONTEXT_LENGTH = 512
#: Transformers writes 1e30 for a tokenizer without a limit.
_LONGEST_REAL_LIMIT = 2**24


def convert_encoder(
    source: Source,
    config: Config,
    labels: Labels | None,
    weights: str | tuple[Checkpoint, Encoder],
    settings: SourceSettings,
    folder: Path,
) -> EncoderFormat:
    """`weights` are an ONNX file, or a checkpoint with its layers."""
    recipe, origin = read_recipe(source), source.origin
    graph_name = weights if isinstance(weights, str) else ""
    model_type = str(config.get("model_type", ""))
    tokenizer = write_tokenizer(source, settings, posixpath.dirname(graph_name), model_type, folder)
    pair = pair_format(folder, tokenizer, config, recipe, origin) if labels else None
    is_in_turn = recipe.takes_messages and not labels
    turn = turn_format(folder, tokenizer, recipe, origin) if is_in_turn else None
    listed = weights[0].listed_tensors if isinstance(weights, tuple) else None
    head, head_tensors = ([], {}) if labels else read_dense(source, recipe, listed or {})

    if isinstance(weights, tuple):
        checkpoint, encoder = weights
        head += labels.head(encoder, tokenizer, origin) if labels else []
        stored = checkpoint.read_tensors()
        report(Progress("converting"))
        form = _write_packed(encoder, stored, checkpoint, settings, folder)
        form.pooling = [encoder.classifier_pooling if labels or encoder.decoder else "MEAN"]
        head_tensors |= encoder.naming.text_model(stored)
    else:
        form = import_encoder(source, settings, graph_name, recipe, bool(labels), folder)

    form.context_length = _context_length(form.context_length, recipe, folder)
    form.prefix, form.lowercases, form.model_type = recipe.prefix, recipe.lowercases, model_type
    if not labels:
        form.pooling = form.pooling and (recipe.pooling or form.pooling)
        form.dimensions, form.normalize = recipe.dimensions, recipe.normalize
    if turn:
        form.turn = turn
    # An export that pools has its head inside it.
    if head and form.pooling:
        form.head_width = write_head(
            Sequential(*head), form.pooled_width, head_tensors, origin, folder / HEAD_FOLDER
        )
    if labels:
        form.labels, form.pair = labels.named(form.vector_length), pair
        form.activation, form.normalize = labels.activation(form.vector_length), labels.is_activated
    return form


def _write_packed(
    encoder: Encoder,
    stored: Mapping[str, Tensor],
    checkpoint: Checkpoint,
    settings: SourceSettings,
    folder: Path,
) -> EncoderFormat:
    source = checkpoint.source
    quantization = "none" if settings.quantization == "none" else checkpoint.quantization or "int8"
    _log.info("Converting %s (quantization: %s). This is done once.", source.name, quantization)
    encoder.write(stored, source.origin, quantization != "none", folder)
    return EncoderFormat(
        quantization=quantization,
        context_length=encoder.context_length,
        is_packed=True,
        width=encoder.hidden_size,
        pooling=[],
        normalize=True,
    )


def _context_length(positions: int, recipe: Recipe, folder: Path) -> int:
    """As in sentence-transformers, its own limit stands before the tokenizer's."""
    config = folder / "tokenizer_config.json"
    stated = recipe.max_length or (
        read_json_object(config).get("model_max_length") if config.exists() else None
    )
    limits = [n for n in (positions, stated) if isinstance(n, int) and 0 < n <= _LONGEST_REAL_LIMIT]
    return min(limits, default=_FALLBACK_CONTEXT_LENGTH)
