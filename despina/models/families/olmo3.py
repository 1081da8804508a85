"""OLMo 3: norms after each block and not before, and a window in three layers of four."""

from dataclasses import replace
from typing import Any

from pydantic import PositiveInt

from despina.models.config import Positive
from despina.models.family import FULL, SLIDING, AttentionType, Family
from despina.models.graph import Module
from despina.models.layers.attention import Attention
from despina.models.layers.containers import Residual, Sequential

_THETA = 500_000


class Olmo3(Family):
    model_type = "olmo3"

    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = False
    rope_theta: Positive = _THETA
    sliding_window: PositiveInt | None = 4096
    layer_types: list[AttentionType] | None = None

    def layer(self, index: int) -> Module:
        return Sequential(
            Residual(self.attention(index), self.norm("post_attention_layernorm")),
            Residual(self.mlp(index), self.norm("post_feedforward_layernorm")),
        )

    def attention(self, index: int) -> Attention:
        norms = (self.norm("q_norm"), self.norm("k_norm"))
        return replace(super().attention(index), whole_norms=norms)

    def default_layer_type(self, index: int) -> str:
        return SLIDING if (index + 1) % 4 else FULL

    def rope_keys(self, index: int) -> dict[str, Any]:
        return self.rope_keys_by_layer_type(index, {FULL: self.rope_theta, SLIDING: _THETA})
