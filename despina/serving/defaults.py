"""What a request gets where it does not say: mostly what the model's own ecosystem gives."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from despina.errors import SetupError, explain
from despina.formats.manifest import Manifest
from despina.protocol.options import UNLIMITED, GenerationOptions
from despina.settings import DecoderSettings

_SAMPLER_OPTIONS = ("temperature", "top_k", "top_p", "min_p")
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
# The rest of generation_config.json is about Transformers' own loop.
_SAMPLING_KEYS = ("do_sample", *_SAMPLER_OPTIONS, "repetition_penalty", "repeat_last_n")
# Any other option needs checks that only a request's own get.
_MAY_HAVE_DEFAULTS = ("do_sample", *_SAMPLER_OPTIONS, *_PENALTIES, "repeat_last_n", "max_tokens")

_TRANSFORMERS_TOP_K = 50
#: Greedy, SmolLM2-360M loops in 7 of 20 open-ended replies, and at a penalty of 1.05 still in 3.
#: A penalty on the question's own words spoils short answers, so it waits until it sees none.
_AGAINST_LOOPS = {"repetition_penalty": 1.1, "repeat_last_n": 64, "repeat_free_tokens": 64}
#: Sent back as `seed`, this means none, so it repeats a greedy reply. Any other would sample.
_NO_SEED = -1

#: Under its template's own system prompt this model refuses one plain question in six.
_SYSTEM_PROMPTS = {"HuggingFaceTB/SmolLM2-360M-Instruct": "You are a helpful assistant."}


def default_system_prompt(manifest: Manifest, settings: DecoderSettings) -> str | None:
    if settings.default_system_prompt is None and settings.chat_template is None:
        return _SYSTEM_PROMPTS.get(manifest.source_id)
    return settings.default_system_prompt or None


def sampling_defaults(manifest: Manifest, settings: DecoderSettings) -> dict[str, Any]:
    """Options by name. `do_sample` is false if a request must ask to be sampled."""
    defaults: dict[str, Any] = {}
    if settings.generation_config == "auto":
        origin = "generation_config.json (--generation-config vllm ignores it)"
        defaults = _given(_validated(_sampling_keys(manifest.generation_config), origin))
        if defaults.get("repetition_penalty") == 1:  # Older tools save every key's default.
            del defaults["repetition_penalty"]
        if defaults.setdefault("do_sample", False):
            defaults.setdefault("top_k", _TRANSFORMERS_TOP_K)
    elif settings.generation_config != "vllm":
        fields = _sampling_keys(_read_config(settings.generation_config))
        defaults = _given(_validated(fields, "--generation-config"))
    override = _validated(settings.override_generation_config, "--override-generation-config")
    if _chooses_sampling(override):
        defaults["do_sample"] = True
    return defaults | _given(override)


def with_defaults(
    options: GenerationOptions, defaults: dict[str, Any], spare_seed: int
) -> GenerationOptions:
    if options.do_sample is False:
        options = options.model_copy(update={"temperature": 0})
    is_search = options.num_beams > 1 or options.use_beam_search
    if defaults.get("do_sample") is False and not (is_search or _chooses_sampling(options)):
        has_penalty = (
            options.dry_multiplier
            or not options.model_fields_set.isdisjoint(_PENALTIES)
            or not defaults.keys().isdisjoint(_PENALTIES)
        )
        defaults = ({} if has_penalty else _AGAINST_LOOPS) | defaults
        # So `max_tokens`, which is what a caller tries on a reply that was cut, gets all of it.
        has_length = options.max_tokens not in (None, UNLIMITED) or options.min_tokens
        defaults |= {"temperature": 0, "end_loops": not (has_length or options.ignore_eos)}
        spare_seed = _NO_SEED
    return options.with_defaults({"seed": spare_seed} | defaults)


def describe_sampling(defaults: dict[str, Any]) -> str:
    """What a request with no options gets, for the log at start-up."""
    options = with_defaults(GenerationOptions(), defaults, _NO_SEED)
    is_sampled = options.temperature > 0
    names = {*_PENALTIES, *_AGAINST_LOOPS, *(_SAMPLER_OPTIONS[1:] if is_sampled else ())}
    changed = options.model_dump(include=names, exclude_defaults=True)
    listed = ", ".join(f"{name} {value:g}" for name, value in changed.items())
    manner = f"sampled at temperature {options.temperature:g}" if is_sampled else "greedy"
    return f"{manner}, with {listed}" if listed else manner


def _chooses_sampling(options: GenerationOptions) -> bool:
    """Clients send `n` and `top_p` at 1 without meaning anything by it."""
    has_cut_off = options.top_k > 0 or options.min_p > 0 or options.top_p * options.top_p_decay < 1
    wants_variety = options.do_sample or options.n > 1 or options.seed is not None or has_cut_off
    return wants_variety or "temperature" in options.model_fields_set


def _read_config(folder: str) -> dict[str, Any]:
    path = Path(folder) / "generation_config.json"
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise SetupError(
            f"--generation-config takes auto, vllm or a folder, and {path} cannot be read: {error}"
        ) from error


def _sampling_keys(config: dict[str, Any]) -> dict[str, Any]:
    return {key: config[key] for key in (*_SAMPLING_KEYS, "max_new_tokens") if key in config}


def _given(options: GenerationOptions) -> dict[str, Any]:
    return options.model_dump(exclude_unset=True)


def _validated(fields: dict[str, Any], origin: str) -> GenerationOptions:
    try:
        options = GenerationOptions.model_validate(fields)
    except ValidationError as error:
        raise SetupError(f"In {origin}: {explain(error).message}") from error
    for name in sorted(options.model_fields_set.difference(_MAY_HAVE_DEFAULTS)):
        raise SetupError(
            f"In {origin}: {name} cannot have a default. These can: "
            f"{', '.join(_MAY_HAVE_DEFAULTS)}."
        )
    return options
