"""Converts a Whisper checkpoint: a decoder, with its encoder and the token ids that it needs."""

import logging
import re
from pathlib import Path

from tokenizers import Tokenizer

from despina.convert.description import GraphFacts, describe
from despina.convert.repository import write_decoder, write_logits
from despina.errors import SetupError, quoted
from despina.formats.speech import FRAMES_PER_SECOND, SAMPLE_RATE, SPEECH_FOLDER, SpeechFormat
from despina.formats.tasks import Task
from despina.models.build import write_graph
from despina.models.config import Config, ConfigError, Unsupported, explained_config_errors
from despina.models.readers.checkpoint import Checkpoint
from despina.models.whisper import Whisper, with_key_biases
from despina.sources.progress import Progress, report
from despina.sources.settings import Quantization, SourceSettings
from despina.sources.source import Source

_log = logging.getLogger(__name__)

_SPECTROGRAM = {
    "sampling_rate": SAMPLE_RATE,
    "hop_length": SAMPLE_RATE // FRAMES_PER_SECOND,
    "n_fft": 400,
    "chunk_length": 30,
}
#: The English-only models have one token fewer.
_SMALLEST_MULTILINGUAL_VOCABULARY = 51865
_LANGUAGE = re.compile(r"<\|([a-z]{2,3})\|>")


def read_whisper(source: Source, settings: SourceSettings, config: Config) -> Whisper:
    """`config` has the overrides."""
    with explained_config_errors(source.origin):
        classes = str(config.get("architectures"))
        if "For" in classes and "ForConditionalGeneration" not in classes:
            raise ConfigError(f"is a {quoted(classes)}, which does not transcribe.")
        if settings.convert != "auto":
            raise ConfigError("is a speech model, which only transcribes. Leave --convert out.")
        if settings.quantization == "int4":
            raise ConfigError(
                "is a speech model, and --quantization int4 is calibrated on text. Leave it out."
            )
        if unread := set(settings.hf_overrides or ()) - set(Whisper.model_fields):
            raise ConfigError(
                f"does not read {quoted(min(unread))}. Take it out of --hf-overrides."
            )
        preprocessor = source.read_json("preprocessor_config.json")
        for key, usual in _SPECTROGRAM.items():
            if preprocessor.get(key, usual) != usual:
                raise Unsupported(key, preprocessor[key])
        return Whisper.model_validate(config)


def convert_whisper(
    checkpoint: Checkpoint,
    config: Config,
    settings: SourceSettings,
    model_id: str,
    repository: Path,
) -> None:
    source, model = checkpoint.source, read_whisper(checkpoint.source, settings, config)
    quantization: Quantization = "none" if settings.quantization == "none" else "int8"
    decoder = model.decoder()
    facts = GraphFacts("paged", quantization, decoder.context_length)
    description = describe(source, settings, facts, model_id)
    description.manifest.task = Task.TRANSCRIBE
    stored = write_decoder(repository, description)
    tokenizer, folder = stored.folder / "tokenizer.json", stored.folder / SPEECH_FOLDER
    folder.mkdir(exist_ok=True)
    with explained_config_errors(source.origin):
        _read_format(source, model, tokenizer).write(folder)

    _log.info("Converting %s (quantization: %s). This is done once.", source.name, quantization)
    tensors = with_key_biases(checkpoint.read_tensors())
    report(Progress("converting"))
    model.write_encoder(tensors, source.origin, quantization != "none", folder)
    logits = write_logits(repository, stored.manifest.logits_model)
    write_graph(decoder, tensors, source.origin, quantization, logits, tokenizer=tokenizer)


def _read_format(source: Source, model: Whisper, tokenizer: Path) -> SpeechFormat:
    """The ids come from the tokenizer, since older fine-tunes' configs lack most of them."""
    added = Tokenizer.from_file(tokenizer).compile().added_tokens
    ids = {token.content: token_id for token_id, token in added.items()}

    def id_of(*names: str) -> int:
        for name in names:
            if ids.get(f"<|{name}|>", model.vocab_size) < model.vocab_size:
                return int(ids[f"<|{name}|>"])
        raise SetupError(
            f"The tokenizer of {source.origin} has no <|{names[0]}|> among the model's tokens. "
            "Name the Whisper model that it was made from with --tokenizer."
        )

    config = source.read_json("generation_config.json") or source.read_json("config.json")
    is_multilingual = config.get(
        "is_multilingual", model.vocab_size >= _SMALLEST_MULTILINGUAL_VOCABULARY
    )
    codes = [found[1] for name in ids if is_multilingual and (found := _LANGUAGE.fullmatch(name))]
    return SpeechFormat(
        num_mel_bins=model.num_mel_bins,
        end=id_of("endoftext"),
        start=id_of("startoftranscript"),
        start_of_prompt=id_of("startofprev"),
        no_speech=id_of("nospeech", "nocaptions"),
        no_timestamps=id_of("notimestamps"),
        languages={code: id_of(code) for code in sorted(codes, key=id_of)},
        tasks={task: id_of(task) for task in ("transcribe", "translate") if is_multilingual},
        suppressed=config.get("suppress_tokens") or [],
        suppressed_at_first=config.get("begin_suppress_tokens") or [],
        latest_first_timestamp=config.get("max_initial_timestamp_index"),
    )
