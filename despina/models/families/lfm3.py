"""LFM3: LFM2 with windows, a gate on each attention head, and norms after each block too."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import AliasChoices, Field, PositiveInt

from despina.models.config import Positive
from despina.models.families.lfm2 import CONV, Lfm, Lfm2
from despina.models.family import FULL, SLIDING, WithAttentionBias, WithWindow
from despina.models.graph import Module
from despina.models.layers.attention import Attention
from despina.models.layers.containers import Residual, Sequential
from despina.models.layers.rope import Rope
from despina.models.readers.weights import Naming

_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
}


class Lfm3(Lfm, WithAttentionBias, WithWindow):
    model_type = "lfm3"
    wrappers = ("lfm3_vl",)
    gguf = Lfm2.gguf.like(
        "lfm3",
        names={
            "attn_output": "self_attn.o_proj",
            "attn_gate": "self_attn.g_proj",
            "post_attention_norm": "post_operator_norm",
            "post_ffw_norm": "post_ffn_norm",
        },
        modules={"q_layernorm": "q_norm", "k_layernorm": "k_norm"},
        windows_rotate_apart=True,
    )
    naming = Naming(renamed=((r"\.self_attn\.gate_proj\.", ".self_attn.g_proj."),))

    intermediate_size: PositiveInt = 7680
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 128
    rms_norm_eps: Positive = Field(1e-5, validation_alias=AliasChoices("rms_norm_eps", "norm_eps"))
    rope_scaling: None = None
    rope_parameters: dict[str, Any] | None = _ROPES
    sliding_window: PositiveInt | None = 256
    layer_types: list[Literal["full_attention", "sliding_attention", "conv"]] | None = None
    conv_taps: PositiveInt = Field(7, alias="conv_L_cache")
    use_sandwich_norm: bool = True
    use_attention_gate: bool = True

    def layer(self, index: int) -> Module:
        if not self.use_sandwich_norm:
            return super().layer(index)
        norm = self.norm
        return Sequential(
            Residual(norm("operator_norm"), self.mixer(index), norm("post_operator_norm")),
            Residual(norm("ffn_norm"), self.mlp(index), norm("post_ffn_norm")),
        )

    def attention(self, index: int) -> Attention:
        return replace(
            super().attention(index),
            head_norms=(self.norm("q_norm"), self.norm("k_norm")),
            head_gate="g_proj" if self.use_attention_gate else None,
            output="o_proj",
        )

    def default_layer_type(self, index: int) -> str:
        if index % 4 == 2:
            return FULL
        return SLIDING if index % 4 == 0 and index else CONV

    def rope(self, index: int) -> Rope | None:
        return None if self.get_layer_types()[index] == CONV else super().rope(index)

    def rope_keys(self, index: int) -> dict[str, Any]:
        return self.rope_keys_by_layer_type(index, dict.fromkeys(_ROPES, self.rope_theta))
