"""Converts a checkpoint, in safetensors or GGUF."""

import logging
from dataclasses import replace
from pathlib import Path

from despina.convert.cache import WORK_FOLDER
from despina.convert.description import GraphFacts, describe
from despina.convert.repository import write_decoder, write_logits, write_vision
from despina.models.architecture import read_architecture, skipped_towers
from despina.models.build import write_graph
from despina.models.readers.checkpoint import Checkpoint
from despina.models.vision import read_vision_architecture, write_vision_graph
from despina.sources.settings import Quantization, SourceSettings

_log = logging.getLogger(__name__)


def convert_checkpoint(
    checkpoint: Checkpoint, settings: SourceSettings, model_id: str, repository: Path
) -> None:
    source = checkpoint.source
    quantization: Quantization = (
        "int8" if settings.quantization == "auto" else settings.quantization
    )
    # Everything that can be refused from the small files is, before the weights are downloaded.
    config = source.read_json("config.json")
    decoder = read_architecture(config, source.origin, settings.hf_overrides)
    if vision := read_vision_architecture(source, decoder.hidden_size):
        decoder = replace(decoder, takes_prompt_embeds=True)
    facts = GraphFacts(
        "paged",
        # Eight bits are only a ceiling, under which quantised weights stay as they came.
        (quantization == "int8" and checkpoint.quantization) or quantization,
        decoder.context_length,
        long_context_length=decoder.long_context_length,
        vision=vision.form if vision else None,
        skipped_towers=[] if vision else skipped_towers(config),
    )
    stored = write_decoder(repository, describe(source, settings, facts, model_id))
    _log.info(
        "Converting %s (quantization: %s). This is done once.", source.name, facts.quantization
    )
    for tower in facts.skipped_towers:
        _log.info("Its %s weights are skipped, since only its text model is served.", tower)
    folder = write_logits(repository, stored.manifest.logits_model)
    write_graph(
        decoder,
        checkpoint.read_tensors(),
        source.origin,
        quantization,
        folder,
        tokenizer=stored.folder / "tokenizer.json",
        work=repository / WORK_FOLDER,
    )
    if vision:
        write_vision_graph(source, vision, quantization, write_vision(repository, model_id))
