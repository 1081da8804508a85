"""What the settings make of a stored encoder. Its embedder must see it the same way."""

from pathlib import Path

from despina.formats.embedding import EncoderFormat
from despina.settings import DecoderSettings

_DEFAULT_TOKENS_PER_RUN = 1024


def configured_form(folder: Path, settings: DecoderSettings) -> EncoderFormat:
    """`folder` is the encoder's version folder."""
    form = EncoderFormat.read(folder)
    form.context_length = min(form.context_length, settings.max_model_len or form.context_length)
    return form.overridden(settings.pooler_config) if settings.pooler_config else form


def tokens_per_run(settings: DecoderSettings) -> int:
    return settings.max_num_batched_tokens or _DEFAULT_TOKENS_PER_RUN
