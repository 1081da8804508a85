"""Phi-3 and Phi-4-mini: Llama with fused projections, and LongRoPE."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, PositiveInt

from despina.models.config import Positive
from despina.models.family import WithWindow
from despina.models.layers.attention import Attention
from despina.models.layers.mlp import Mlp
from despina.models.readers.gguf.form import GgufForm


class Phi3(WithWindow):
    model_type = "phi3"
    gguf = GgufForm(
        ("phi3",),
        defaults={"tokenizer.markers_take_spaces": True},  # No file can say so.
        keys={"original_max_position_embeddings": "rope.scaling.original_context_length"},
        names={"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
        keeps_qkv_fused=True,
    )

    intermediate_size: PositiveInt = 8192
    rms_norm_eps: Positive = 1e-5
    max_position_embeddings: int = Field(4096, ge=2)
    original_max_position_embeddings: PositiveInt | None = 4096
    partial_rotary_factor: float = 1

    # The published configs name remote code and have these keys, at values that change nothing.
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    lm_head_bias: Literal[False] = False
    full_attn_mod: Literal[1] = 1
    interpolate_factor: Literal[1] = 1

    def rotated_share(self) -> float:
        return self.partial_rotary_factor

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), inputs=("qkv_proj",))

    def mlp(self, index: int) -> Mlp:
        return Mlp(self.intermediate_size, self.hidden_act, inputs=("gate_up_proj",))

    def rope_keys(self, index: int) -> dict[str, Any]:
        keys = super().rope_keys(index)
        # The first of these models called LongRoPE by that name.
        is_yarn = keys.get("rope_type", keys.get("type")) == "yarn"
        return keys | {"rope_type": "longrope"} if is_yarn else keys
