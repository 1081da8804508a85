"""GLM-4.5 and its successors: DeepSeek's way of routing, with ordinary attention."""

from dataclasses import replace

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from despina.kernels.schema import Routing
from despina.models.config import Positive
from despina.models.decoder import Decoder
from despina.models.family import Family, WithAttentionBias
from despina.models.graph import Module
from despina.models.layers.attention import Attention
from despina.models.layers.containers import Sum
from despina.models.layers.mlp import Mlp
from despina.models.layers.moe import Moe, Router, expert_activation
from despina.models.readers.gguf.form import GgufForm


class GroupedRouting(Family):
    """Sigmoid scores, a bias that balances the load, and a choice among the best groups only."""

    n_routed_experts: PositiveInt = Field(
        8, validation_alias=AliasChoices("n_routed_experts", "num_local_experts")
    )
    num_experts_per_tok: PositiveInt = 2
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1

    def router(self) -> Router:
        routing = Routing(
            self.n_routed_experts,
            self.num_experts_per_tok,
            "sigmoid",
            self.norm_topk_prob,
            epsilon=1e-20,
            num_groups=self.n_group,
            top_groups=self.topk_group,
        )
        bias = "gate.e_score_correction_bias"
        return Router(routing, choice_bias=bias, gain=self.routed_scaling_factor)


class SharedExperts(GroupedRouting, WithAttentionBias):
    """A few dense layers come first. In the rest, every token also passes the shared experts."""

    gguf = GgufForm(
        (),
        keys={
            "first_k_dense_replace": "leading_dense_block_count",
            "n_shared_experts": "expert_shared_count",
        },
        modules={"shared_expert": "shared_experts"},
    )
    has_mtp = True

    first_k_dense_replace: NonNegativeInt = 1
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 1408
    n_shared_experts: PositiveInt = 1

    def decoder(self) -> Decoder:
        # A layer after the last one is the draft head.
        drafter = rf"^model\.layers\.{self.num_hidden_layers}\."
        return replace(super().decoder(), naming=replace(self.naming, ignored=(drafter,)))

    def is_dense(self, index: int) -> bool:
        return index < self.first_k_dense_replace

    def mlp(self, index: int) -> Module:
        if self.is_dense(index):
            return super().mlp(index)
        size = self.moe_intermediate_size
        return Sum(
            Moe(self.router(), size, expert_activation(self.hidden_act)),
            Mlp(self.n_shared_experts * size, self.hidden_act, name="mlp.shared_experts"),
        )


class Glm4Moe(SharedExperts):
    model_type = "glm4_moe"
    gguf = SharedExperts.gguf.like("glm4moe")

    num_key_value_heads: PositiveInt | None = 8
    use_qk_norm: bool = False
    rms_norm_eps: Positive = 1e-5
    max_position_embeddings: int = Field(131072, ge=2)
    partial_rotary_factor: float = 0.5

    def rotated_share(self) -> float:
        return self.partial_rotary_factor

    def attention(self, index: int) -> Attention:
        norms = (self.norm("q_norm"), self.norm("k_norm")) if self.use_qk_norm else ()
        return replace(super().attention(index), head_norms=norms, output_bias=False)
