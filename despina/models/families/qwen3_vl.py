"""Qwen3-VL's text models: Qwen3 and its mixture, with a time, a row and a column for each token."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from despina.models.config import Positive
from despina.models.decoder import Decoder
from despina.models.families.qwen3 import Qwen3
from despina.models.families.qwen3_moe import QwenExperts
from despina.models.layers.rope import Rope
from despina.models.readers.gguf.form import GgufForm

#: They are among the rope's keys, but say nothing about its frequencies.
AXES_KEYS = {"mrope_section": None, "mrope_interleaved": None}


class _Axes(BaseModel):
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt]


def with_axes(rope: Rope | None, keys: dict[str, Any], sections: tuple[int, int, int]) -> Rope:
    """The frequencies go to the three axes in turn. Those past an axis's share go to time."""
    assert rope
    shares = _Axes(mrope_section=keys.get("mrope_section") or sections).mrope_section
    turns = (divmod(index, 3) for index in range(len(rope.inverse_frequencies)))
    return replace(rope, axes=tuple(axis if lap < shares[axis] else 0 for lap, axis in turns))


class Qwen3Vl(Qwen3):
    model_type = "qwen3_vl_text"
    wrappers = ("qwen3_vl",)
    gguf = GgufForm(("qwen3vl",))

    max_position_embeddings: int = Field(128000, ge=2)
    rope_theta: Positive = 500_000
    use_sliding_window: Literal[False] = False

    def rope(self, index: int) -> Rope:
        return with_axes(super().rope(index), super().rope_keys(index), (24, 20, 20))

    def rope_keys(self, index: int) -> dict[str, Any]:
        return super().rope_keys(index) | AXES_KEYS


class Qwen3VlMoe(Qwen3Vl, QwenExperts):
    model_type = "qwen3_vl_moe_text"
    wrappers = ("qwen3_vl_moe",)
    gguf = GgufForm(("qwen3vlmoe",))

    num_key_value_heads: PositiveInt | None = 16
    head_dim: PositiveInt | None = None
    norm_topk_prob: Literal[True] = True

    def decoder(self) -> Decoder:
        depths = (
            (r"\.gate_up_proj$", self.hidden_size),
            (r"\.down_proj$", self.moe_intermediate_size),
        )
        return replace(super().decoder(), naming=replace(self.naming, either_way=depths))
