"""Rotary position embeddings: from a config's scaling rule to each pair's frequency."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from despina.models.config import (
    Config,
    LayerType,
    Positive,
    explain_config,
    invalid_config,
    unsupported,
)

_Frequencies = NDArray[np.float64]


@dataclass(frozen=True)
class Rope:
    inverse_frequencies: tuple[float, ...]
    #: Multiplies the cosines and sines.
    amplitude: float
    #: Set where the frequencies hold only for sequences up to this length.
    max_length: int | None


class _Rule(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rope_type: Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope", "su"]
    rope_theta: float = Field(gt=1, allow_inf_nan=False)
    partial_rotary_factor: float = Field(1, gt=0, le=1)
    original_max_position_embeddings: int = Field(ge=2)
    max_position_embeddings: PositiveInt
    factor: Positive | None = None
    attention_factor: Positive | None = None
    low_freq_factor: Positive = 1
    high_freq_factor: Positive = 4
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    truncate: bool = True
    short_factor: list[Positive] = []
    long_factor: list[Positive] = []

    @property
    def stretch(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings


def read_rope(config: Config, layer_type: LayerType, head_size: int, origin: str) -> Rope:
    try:
        rule = _Rule.model_validate(_parameters(config, layer_type))
    except ValidationError as error:
        raise explain_config(error, origin, {}) from error
    if rule.partial_rotary_factor != 1 and config.partial_rotary_factor is None:
        raise unsupported(origin, "partial_rotary_factor", rule.partial_rotary_factor)
    if rule.rope_type in ("linear", "llama3") and rule.factor is None:
        raise invalid_config(origin, f"{rule.rope_type} rope scaling needs a factor")
    width = int(head_size * rule.partial_rotary_factor)
    frequencies = rule.rope_theta ** -(np.arange(0, width, 2) / width)
    # Beyond its original length longrope turns to other frequencies for the whole sequence, which
    # would change every cached key. Up to there it is exact.
    is_longrope = rule.rope_type in ("longrope", "su")
    if is_longrope and len(rule.short_factor) != len(frequencies):
        raise invalid_config(origin, f"short_factor must have {len(frequencies)} entries")
    scaled, amplitude = _SCALINGS[rule.rope_type](frequencies, rule)
    max_length = rule.original_max_position_embeddings if is_longrope else None
    return Rope(tuple(scaled), amplitude, max_length)


def _parameters(config: Config, layer_type: LayerType) -> dict[str, Any]:
    """One layer type's parameters, from either Transformers 4's spelling or 5's."""
    is_local = layer_type == "sliding_attention" and config.rope_local_base_freq is not None
    given = config.rope_scaling or config.rope_parameters or {}
    if isinstance(given.get(layer_type), dict):
        given = given[layer_type]
    elif is_local:
        given = {}
    given = {name: value for name, value in given.items() if value is not None}
    defaults = {
        "rope_type": given.pop("type", "default"),
        "rope_theta": config.rope_local_base_freq if is_local else config.rope_theta,
        "partial_rotary_factor": config.partial_rotary_factor or 1,
        "original_max_position_embeddings": config.max_position_embeddings,
        "max_position_embeddings": config.max_position_embeddings,
    }
    if config.original_max_position_embeddings:
        given["original_max_position_embeddings"] = config.original_max_position_embeddings
    return defaults | given


def _unscaled(frequencies: _Frequencies, rule: _Rule) -> tuple[_Frequencies, float]:
    return frequencies, 1


def _linear(frequencies: _Frequencies, rule: _Rule) -> tuple[_Frequencies, float]:
    return frequencies / rule.stretch, 1


def _llama3(frequencies: _Frequencies, rule: _Rule) -> tuple[_Frequencies, float]:
    turns = rule.original_max_position_embeddings * frequencies / math.tau
    slowed = np.interp(turns, [rule.low_freq_factor, rule.high_freq_factor], [1, 0])
    return _slow_down(frequencies, slowed, rule), 1


def _yarn(frequencies: _Frequencies, rule: _Rule) -> tuple[_Frequencies, float]:
    pairs = len(frequencies)

    def pair_that_makes(turns: float) -> float:
        radians = turns * math.tau
        return pairs * math.log(rule.original_max_position_embeddings / radians, rule.rope_theta)

    first, last = pair_that_makes(rule.beta_fast), pair_that_makes(rule.beta_slow)
    if rule.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / max(last - first, 0.001), 0, 1)
    amplitude = rule.attention_factor or 1 + 0.1 * math.log(max(rule.stretch, 1))
    return _slow_down(frequencies, slowed, rule), amplitude


def _longrope(frequencies: _Frequencies, rule: _Rule) -> tuple[_Frequencies, float]:
    growth = math.log(max(rule.stretch, 1), rule.original_max_position_embeddings)
    return frequencies / rule.short_factor, rule.attention_factor or math.sqrt(1 + growth)


def _slow_down(frequencies: _Frequencies, share: _Frequencies, rule: _Rule) -> _Frequencies:
    """Each frequency, moved by its `share` of the way to being divided by the stretch."""
    return frequencies * (1 - share + share / rule.stretch)


_SCALINGS: dict[str, Callable[[_Frequencies, _Rule], tuple[_Frequencies, float]]] = {
    "default": _unscaled,
    "dynamic": _unscaled,  # It starts to scale only past the context that we serve.
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "su": _longrope,
}
