"""Writes an identified model into a repository."""

import logging
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from despina.convert.cache import WORK_FOLDER
from despina.convert.description import GraphFacts, describe
from despina.convert.embedding.converter import convert_encoder
from despina.convert.estimate import check_room
from despina.convert.identify import identify
from despina.convert.imported.importer import import_graph
from despina.convert.repository import write_decoder, write_embedder, write_logits, write_vision
from despina.convert.speech import convert_whisper
from despina.errors import SetupError
from despina.formats.tasks import Task
from despina.models.architecture import skipped_towers
from despina.models.build import write_graph
from despina.models.decoder import Decoder
from despina.models.readers.checkpoint import Checkpoint
from despina.models.towers import Vision
from despina.protocol.tensors import logits_name
from despina.sources.progress import Progress, report
from despina.sources.settings import Quantization, SourceSettings
from despina.sources.source import Source

_log = logging.getLogger(__name__)


def build(
    source: Source, settings: SourceSettings, model_id: str, must_fit: bool, repository: Path
) -> None:
    with identify(source, settings) as identity:
        check_room(source, identity, settings.quantization, repository, must_fit)
        source, config, task, labels, weights, vision = identity
        match weights:
            case (checkpoint, _) if task is Task.TRANSCRIBE:
                convert_whisper(checkpoint, config, settings, model_id, repository)
            case (checkpoint, Decoder() as decoder):
                _convert_decoder(checkpoint, decoder, vision, settings, model_id, repository)
            case str() if task.generates:
                logits = write_logits(repository, logits_name(model_id))
                facts = import_graph(source, settings, logits)
                write_decoder(repository, describe(source, settings, facts, model_id))
            case _:
                write = partial(convert_encoder, source, config, labels, weights, settings)
                write_embedder(repository, model_id, write)


def _convert_decoder(
    checkpoint: Checkpoint,
    decoder: Decoder,
    vision: Vision | None,
    settings: SourceSettings,
    model_id: str,
    repository: Path,
) -> None:
    source = checkpoint.source
    quantization: Quantization = (
        "int8" if settings.quantization == "auto" else settings.quantization
    )
    facts = GraphFacts(
        "paged",
        # Eight bits are only a ceiling, under which quantised weights stay as they came.
        (quantization == "int8" and checkpoint.quantization) or quantization,
        decoder.context_length,
        long_context_length=decoder.long_context_length,
    )
    files = describe(source, settings, facts, model_id)
    _log.info(
        "Converting %s (quantization: %s). This is done once.", source.name, facts.quantization
    )
    tensors = checkpoint.read_tensors()
    if vision:
        folder = write_vision(repository, model_id)
        try:
            vision.check_tokenizer(files.files["tokenizer.json"])
            # Never 4 bits: arithmetic bounds a tower's speed, so they would only cost accuracy.
            form = vision.write(tensors, source.origin, quantization != "none", folder)
        except SetupError as error:  # Models that were tuned for text often keep half a tower.
            _log.warning("It will read only text. %s", error)
            shutil.rmtree(folder.parent)
        else:
            files.manifest.vision = form
            decoder = replace(decoder, inset_width=form.hidden_size)
    config = source.read_json("config.json")
    files.manifest.skipped_towers = skipped_towers(config, files.manifest.vision)
    for tower in files.manifest.skipped_towers:
        _log.info("Its %s weights are skipped.", tower)
    stored = write_decoder(repository, files)
    folder = write_logits(repository, stored.manifest.logits_model)
    report(Progress("converting"))
    write_graph(
        decoder,
        tensors,
        source.origin,
        quantization,
        folder,
        tokenizer=stored.folder / "tokenizer.json",
        work=repository / WORK_FOLDER,
    )
