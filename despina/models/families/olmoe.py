"""OLMoE: many small experts, and a norm over all the queries and over all the keys."""

from dataclasses import replace

from pydantic import AliasChoices, Field, PositiveInt

from despina.kernels.schema import Routing
from despina.models.config import Positive
from despina.models.family import WithAttentionBias
from despina.models.graph import Module
from despina.models.layers.attention import Attention
from despina.models.layers.moe import Moe, Router, expert_activation
from despina.models.readers.gguf.form import GgufForm


class Olmoe(WithAttentionBias):
    model_type = "olmoe"
    gguf = GgufForm(("olmoe",))

    intermediate_size: PositiveInt = 2048
    clip_qkv: None = None
    rms_norm_eps: Positive = 1e-5
    max_position_embeddings: int = Field(4096, ge=2)
    num_experts: PositiveInt = Field(
        64, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: PositiveInt = 8
    norm_topk_prob: bool = False

    def attention(self, index: int) -> Attention:
        norms = (self.norm("q_norm"), self.norm("k_norm"))
        return replace(super().attention(index), whole_norms=norms)

    def mlp(self, index: int) -> Module:
        routing = Routing(
            self.num_experts, self.num_experts_per_tok, "softmax", self.norm_topk_prob
        )
        return Moe(Router(routing), self.intermediate_size, expert_activation(self.hidden_act))
