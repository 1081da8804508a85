"""Qwen's mixtures. Qwen2's has a shared expert with a gate, to which the hybrids return."""

from dataclasses import replace

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from despina.kernels.schema import Routing
from despina.models.families.qwen2 import Qwen
from despina.models.families.qwen3 import Qwen3
from despina.models.family import FULL, SLIDING, Family
from despina.models.graph import Module
from despina.models.layers.attention import Attention
from despina.models.layers.containers import Sum
from despina.models.layers.mlp import Mlp
from despina.models.layers.moe import GatedSharedExpert, Moe, Router, expert_activation
from despina.models.readers.gguf.form import GgufForm


class QwenExperts(Family):
    """The feed-forward keys that every generation shares.

    It goes last among the bases, since the first base gives every field that it has its default.
    """

    num_experts: NonNegativeInt = Field(
        validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def mlp(self, index: int) -> Module:
        is_dense = index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step
        if is_dense or not self.num_experts:
            return super().mlp(index)
        return self.mixture()

    def mixture(self) -> Module:
        routing = Routing(
            self.num_experts, self.num_experts_per_tok, renormalize=self.norm_topk_prob
        )
        return Moe(Router(routing), self.moe_intermediate_size, expert_activation(self.hidden_act))


class QwenSharedExperts(QwenExperts):
    shared_expert_intermediate_size: PositiveInt = 512

    def mixture(self) -> Module:
        size = self.shared_expert_intermediate_size
        shared = Mlp(size, self.hidden_act, name="mlp.shared_expert")
        return Sum(super().mixture(), GatedSharedExpert(shared, "mlp.shared_expert_gate"))


class Qwen2Moe(Qwen, QwenSharedExperts):
    model_type = "qwen2_moe"
    gguf = GgufForm(("qwen2moe",))

    num_key_value_heads: PositiveInt | None = 16
    #: Transformers 5 saves 0 for no window.
    sliding_window: NonNegativeInt | None = 4096
    shared_expert_intermediate_size: PositiveInt = 5632
    qkv_bias: bool = True

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), input_bias=self.qkv_bias)

    def default_layer_type(self, index: int) -> str:
        has_window = self.window() and index % 2 == 0 and index < self.max_window_layers
        return SLIDING if has_window else FULL


class Qwen3Moe(Qwen3, QwenExperts):
    model_type = "qwen3_moe"
    gguf = GgufForm(("qwen3moe",), config={"norm_topk_prob": True})

    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = None

    def get_layer_types(self) -> list[str]:
        return [SLIDING if self.window() else FULL] * self.num_hidden_layers
