"""OLMo 2: Llama with norms after each block and not before, and of all the queries and keys."""

from dataclasses import replace

from despina.models.config import Positive
from despina.models.family import WithAttentionBias
from despina.models.graph import Module
from despina.models.layers.attention import Attention
from despina.models.layers.containers import Residual, Sequential


class Olmo2(WithAttentionBias):
    model_type = "olmo2"

    rms_norm_eps: Positive = 1e-5

    def layer(self, index: int) -> Module:
        return Sequential(
            Residual(self.attention(index), self.norm("post_attention_layernorm")),
            Residual(self.mlp(index), self.norm("post_feedforward_layernorm")),
        )

    def attention(self, index: int) -> Attention:
        norms = (self.norm("q_norm"), self.norm("k_norm"))
        return replace(super().attention(index), whole_norms=norms)
