"""Lays `--hf-overrides` over a config. Each may spell the rope as Transformers 4 or 5 does."""

from despina.models.config import Config

_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")


def of_text_model(overrides: Config) -> Config:
    """A wrapped model's keys may be given inside `text_config`, as in vLLM, or without it."""
    match overrides:
        case {"text_config": dict(inner), **others}:
            return others | inner
    return overrides


def apply_overrides(config: Config, overrides: Config) -> Config:
    merged = {**_in_version_4_spelling(config)}
    stored, given = merged.get("rope_parameters"), overrides.get("rope_parameters")
    if given:
        merged["rope_scaling"] = None  # It would win over them.
    merged |= overrides
    if isinstance(stored, dict) and isinstance(given, dict):  # An entry for each type of layer.
        merged["rope_parameters"] = stored | given
    return merged


def _in_version_4_spelling(config: Config) -> Config:
    """There theta outlives a new scaling, and the scaling outlives a new theta."""
    stored = config.get("rope_parameters")
    if not isinstance(stored, dict) or "rope_theta" not in stored or config.get("rope_scaling"):
        return config
    beside = {key: value for key, value in stored.items() if key in _BESIDE_SCALING}
    scaling = {key: value for key, value in stored.items() if key not in _BESIDE_SCALING}
    return {**config, **beside, "rope_parameters": {}, "rope_scaling": scaling}
