"""Qwen3.5 and Qwen3-Next: gated delta nets in three layers of four, and gated attention."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field, PositiveInt

from despina.kernels.schema import ScanShape
from despina.models.families.qwen3_moe import QwenExperts
from despina.models.family import FULL, LINEAR, Family, HybridType
from despina.models.graph import Module
from despina.models.layers.attention import Attention
from despina.models.layers.norm import RmsNorm
from despina.models.layers.recurrent import Convolution, GatedDeltaNet


class Qwen35(Family):
    model_type = "qwen3_5_text"
    wrapper = "qwen3_5"
    is_by_key_head: ClassVar[bool] = False

    hidden_act: Literal["silu", "swish"] = "silu"
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    attention_bias: bool = False
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] | None = None
    max_position_embeddings: int = Field(32768, ge=2)
    partial_rotary_factor: float = 0.25
    layer_types: list[HybridType] | None = None
    full_attention_interval: PositiveInt = 4
    linear_conv_kernel_dim: PositiveInt = 4
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128

    def mixer(self, index: int) -> Module:
        if self.get_layer_types()[index] == FULL:
            return self.attention(index)
        shape = ScanShape(
            self.linear_num_value_heads,
            self.linear_num_key_heads,
            self.linear_key_head_dim,
            self.linear_value_head_dim,
        )
        convolution = Convolution("conv1d", self.linear_conv_kernel_dim)
        return GatedDeltaNet(shape, convolution, self.rms_norm_eps, self.is_by_key_head)

    def attention(self, index: int) -> Attention:
        norms = (self.norm("q_norm"), self.norm("k_norm"))
        return replace(super().attention(index), head_norms=norms, gated=True)

    def norm(self, name: str | None) -> RmsNorm:
        return RmsNorm(name, self.rms_norm_eps, offset=1)

    def default_layer_type(self, index: int) -> str:
        return LINEAR if (index + 1) % self.full_attention_interval else FULL

    def rope_keys(self, index: int) -> dict[str, Any]:
        """The three axes of an image's positions are all the same for text."""
        return super().rope_keys(index) | {"mrope_section": None, "mrope_interleaved": None}


class Qwen35Moe(Qwen35, QwenExperts):
    model_type = "qwen3_5_moe_text"
    wrapper = "qwen3_5_moe"

    num_key_value_heads: PositiveInt | None = 2
    shared_expert_intermediate_size: PositiveInt = 512
    norm_topk_prob: Literal[True] = True


class Qwen3Next(Qwen35, QwenExperts):
    model_type = "qwen3_next"
    is_by_key_head = True

    num_key_value_heads: PositiveInt | None = 2
    shared_expert_intermediate_size: PositiveInt = 512
    norm_topk_prob: bool = True
