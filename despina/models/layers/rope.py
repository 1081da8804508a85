"""Rotary position embeddings: from a config's scaling rule to each pair's frequency."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from despina.kernels import schema
from despina.models.config import InvalidConfig, Positive
from despina.models.graph import Graph, Values

_Frequencies = NDArray[np.float64]


@dataclass(frozen=True)
class Rope:
    inverse_frequencies: tuple[float, ...]
    #: Multiplies the cosines and sines.
    amplitude: float
    #: The longest sequence that these frequencies are for.
    context_length: int
    #: LongRoPE's others, for a server that is started with a longer context than that.
    long_frequencies: tuple[float, ...] = ()
    #: For each frequency, which of an image token's rope positions it turns by.
    axes: tuple[int, ...] = ()
    #: YaRN's gain for all of a query and of a key, which only latent attention applies.
    whole_head_gain: float = 1

    def angles(self, graph: Graph) -> tuple[str, str]:
        """Each token's cosines and sines. Layers that rotate alike share one node."""
        name = graph.once(self, lambda: self._emit(graph))
        return f"{name}.cos", f"{name}.sin"

    def _emit(self, graph: Graph) -> str:
        name = graph.new_name("rotary")
        frequencies = graph.constant(np.array(self.inverse_frequencies, np.float32))
        positions = Values(schema.POSITIONS, 1)
        if self.axes and graph.has_media:
            axes = graph.constant(np.array(self.axes))
            positions = graph.op("Gather", Values(schema.ROPE_POSITIONS, 1), axes, axis=1)
        node = schema.rotary_angles(
            frequencies, f"{name}.cos", f"{name}.sin", self.amplitude, positions.name
        )
        if self.long_frequencies:
            schema.tag_long_frequencies(node, self.context_length, self.long_frequencies)
        graph.writer.add(node)
        return name


class RopeParameters(BaseModel):
    """A config's `rope_parameters`. A key that is not here is refused."""

    model_config = ConfigDict(extra="forbid")

    rope_type: Literal[
        "default", "linear", "dynamic", "proportional", "llama3", "yarn", "longrope", "su"
    ]
    rope_theta: float = Field(gt=1, allow_inf_nan=False)
    partial_rotary_factor: float = Field(1, gt=0, le=1)
    original_max_position_embeddings: int = Field(ge=2)
    max_position_embeddings: PositiveInt
    factor: Positive | None = None
    attention_factor: Positive | None = None
    # Llama 3's.
    low_freq_factor: Positive = 1
    high_freq_factor: Positive = 4
    # YaRN's. `finetuned` only records how the model was trained.
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    truncate: bool = True
    mscale: float = Field(0, ge=0, allow_inf_nan=False)
    mscale_all_dim: float = Field(0, ge=0, allow_inf_nan=False)
    attn_factor: Positive = 1
    finetuned: bool = False
    # LongRoPE's.
    short_factor: list[Positive] = []
    long_factor: list[Positive] = []

    def rope(self, head_size: int) -> Rope:
        if self.rope_type in ("linear", "llama3") and self.factor is None:
            raise InvalidConfig(f"{self.rope_type} rope scaling needs a factor")
        width = int(head_size * self.partial_rotary_factor)
        plain = self._frequencies(width)
        match self.rope_type:
            case "default" | "dynamic":  # The second starts to scale only past the context.
                return self._unextended(plain)
            case "linear":
                return self._unextended(plain / self._stretch)
            case (
                "proportional"
            ):  # The whole head's frequencies, of which the slow ones stand still.
                turns = np.arange(head_size // 2) < width // 2
                return self._unextended(turns * self._frequencies(head_size) / (self.factor or 1))
            case "llama3":
                return self._llama3(plain)
            case "yarn":
                return self._yarn(plain)
            case "longrope" | "su":
                return self._longrope(plain)

    @property
    def _stretch(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings

    def _frequencies(self, width: int) -> _Frequencies:
        return np.asarray(self.rope_theta ** -(np.arange(0, width, 2) / width))

    def _unextended(self, frequencies: _Frequencies) -> Rope:
        return Rope(tuple(frequencies), 1, self.max_position_embeddings)

    def _slowed(self, frequencies: _Frequencies, share: _Frequencies) -> _Frequencies:
        """Each frequency, moved by its `share` of the way to being divided by the stretch."""
        return frequencies * (1 - share + share / self._stretch)

    def _llama3(self, frequencies: _Frequencies) -> Rope:
        turns = self.original_max_position_embeddings * frequencies / math.tau
        share = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [1, 0])
        return self._unextended(self._slowed(frequencies, share))

    def _yarn(self, frequencies: _Frequencies) -> Rope:
        pairs, original = len(frequencies), self.original_max_position_embeddings
        first, last = (
            pairs * math.log(original / (turns * math.tau), self.rope_theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        share = np.clip((np.arange(pairs) - first) / max(last - first, 0.001), 0, 1)

        growth = 0.1 * math.log(max(self._stretch, 1))
        amplitude = 1 + growth
        if self.mscale and self.mscale_all_dim:
            amplitude = (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return Rope(
            tuple(self._slowed(frequencies, share)),
            self.attention_factor or amplitude * self.attn_factor,
            max(self.max_position_embeddings, int(original * self._stretch)),
            whole_head_gain=1 + growth * self.mscale_all_dim,
        )

    def _longrope(self, frequencies: _Frequencies) -> Rope:
        if not len(self.short_factor) == len(self.long_factor) == len(frequencies):
            raise InvalidConfig(f"short_factor and long_factor need {len(frequencies)} entries")
        original = self.original_max_position_embeddings
        return Rope(
            tuple(frequencies / self.short_factor),
            self.attention_factor or math.sqrt(1 + math.log(max(self._stretch, 1), original)),
            min(original, self.max_position_embeddings),
            tuple(frequencies / self.long_factor),
        )
