"""A model's sampling defaults, from its generation_config.json and the server's settings."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from despina.errors import SetupError, explain
from despina.formats.manifest import Manifest
from despina.protocol.options import GenerationOptions
from despina.settings import DecoderSettings

_SAMPLER_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# The keys that vLLM takes. The rest of the file is about Transformers' own loop.
_SAMPLING_KEYS = (*_SAMPLER_OPTIONS, "max_new_tokens")
# Any other option needs checks that only a request's own get.
_MAY_HAVE_DEFAULTS = (*_SAMPLER_OPTIONS, "frequency_penalty", "presence_penalty", "max_tokens")


def sampling_defaults(manifest: Manifest, settings: DecoderSettings) -> dict[str, Any]:
    config = _generation_config(manifest, settings.generation_config)
    from_model = {key: config[key] for key in _SAMPLING_KEYS if key in config}
    return {
        **_validated(from_model, "generation_config.json (--generation-config vllm ignores it)"),
        **_validated(settings.override_generation_config, "--override-generation-config"),
    }


def _generation_config(manifest: Manifest, source: str) -> dict[str, Any]:
    if source == "auto":
        return manifest.generation_config
    if source == "vllm":
        return {}
    path = Path(source) / "generation_config.json"
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise SetupError(
            f"--generation-config takes auto, vllm or a folder, and {path} cannot be read: {error}"
        ) from error


def _validated(fields: dict[str, Any], origin: str) -> dict[str, Any]:
    try:
        options = GenerationOptions.model_validate(fields)
    except ValidationError as error:
        raise SetupError(f"In {origin}: {explain(error).message}") from error
    for name in sorted(options.model_fields_set.difference(_MAY_HAVE_DEFAULTS)):
        raise SetupError(
            f"In {origin}: {name} cannot have a default. These can: "
            f"{', '.join(_MAY_HAVE_DEFAULTS)}."
        )
    return {name: getattr(options, name) for name in options.model_fields_set}
