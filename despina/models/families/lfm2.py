"""LFM2 and its mixture: a gated short convolution in most layers, and attention in the rest."""

from dataclasses import replace
from typing import Literal

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from despina.kernels.schema import Routing
from despina.models.config import Positive
from despina.models.decoder import Decoder
from despina.models.family import FULL, WithLayerTypes
from despina.models.graph import Module
from despina.models.layers.attention import Attention
from despina.models.layers.containers import Residual, Sequential
from despina.models.layers.mlp import Mlp
from despina.models.layers.moe import Moe, Router, expert_activation
from despina.models.layers.recurrent import Convolution, ShortConv
from despina.models.readers.gguf.form import GgufForm

CONV = "conv"


class Lfm(WithLayerTypes):
    """What every generation shares."""

    num_key_value_heads: PositiveInt | None = 8
    rms_norm_eps: Positive = Field(1e-5, alias="norm_eps")
    tie_word_embeddings: bool = Field(
        True, validation_alias=AliasChoices("tie_embedding", "tie_word_embeddings")
    )
    max_position_embeddings: int = Field(128000, ge=2)
    rope_theta: Positive = 1_000_000
    conv_taps: PositiveInt = Field(3, alias="conv_L_cache")
    conv_bias: bool = False

    def decoder(self) -> Decoder:
        return replace(super().decoder(), final_norm=self.norm("embedding_norm"))

    def layer(self, index: int) -> Module:
        return Sequential(
            Residual(self.norm("operator_norm"), self.mixer(index)),
            Residual(self.norm("ffn_norm"), self.mlp(index)),
        )

    def mixer(self, index: int) -> Module:
        if self.get_layer_types()[index] != CONV:
            return self.attention(index)
        return ShortConv(Convolution("conv", self.conv_taps, self.conv_bias))

    def attention(self, index: int) -> Attention:
        norms = (self.norm("q_layernorm"), self.norm("k_layernorm"))
        return replace(super().attention(index), head_norms=norms, output="out_proj")

    def mlp(self, index: int) -> Module:
        return Mlp(self.mlp_size(), "silu", name="feed_forward", inputs=("w1", "w3"), output="w2")

    def mlp_size(self) -> int:
        return self.intermediate_size


class Lfm2(Lfm):
    model_type = "lfm2"
    wrappers = ("lfm2_vl",)
    gguf = GgufForm(
        ("lfm2",),
        defaults={"tokenizer.ggml.pre": "lfm2"},
        keys={"norm_eps": "attention.layer_norm_rms_epsilon", "conv_L_cache": "shortconv.l_cache"},
        config={"block_auto_adjust_ff_dim": False},
        # Some of Ollama's files give the size from before that adjustment.
        derive=lambda header: {"intermediate_size": header.shapes["blk.0.ffn_up.weight"][0]},
        names={
            "token_embd_norm": "embedding_norm",
            "output_norm": "embedding_norm",
            "attn_norm": "operator_norm",
            "attn_output": "self_attn.out_proj",
            "attn_q_norm": "self_attn.q_layernorm",
            "attn_k_norm": "self_attn.k_layernorm",
            "ffn_norm": "ffn_norm",
            "ffn_gate": "mlp.w1",
            "ffn_up": "mlp.w3",
            "ffn_down": "mlp.w2",
        },
        modules={"mlp": "feed_forward", "shortconv": "conv"},
    )

    intermediate_size: PositiveInt = Field(
        12288, validation_alias=AliasChoices("block_ff_dim", "intermediate_size")
    )
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1
    block_multiple_of: PositiveInt = 256
    layer_types: list[Literal["full_attention", "conv"]] | None = None
    full_attn_idxs: list[int] | None = None

    def mlp_size(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        size = 2 * self.intermediate_size // 3
        if self.block_ffn_dim_multiplier is None:
            return size
        size = int(self.block_ffn_dim_multiplier * size)
        return size + -size % self.block_multiple_of

    def default_layer_type(self, index: int) -> str:
        return FULL if self.full_attn_idxs is None or index in self.full_attn_idxs else CONV


class Lfm2Moe(Lfm):
    model_type = "lfm2_moe"
    gguf = Lfm2.gguf.like(
        "lfm2moe",
        derive=lambda _: {},
        keys={"num_dense_layers": "leading_dense_block_count"},
        names={"exp_probs_b.bias": "mlp.expert_bias"},
    )

    intermediate_size: PositiveInt = 7168
    layer_types: list[Literal["full_attention", "conv"]]
    num_dense_layers: NonNegativeInt = 2
    num_experts: PositiveInt = 32
    num_experts_per_tok: PositiveInt = 4
    moe_intermediate_size: PositiveInt = 1792
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1

    def mlp(self, index: int) -> Module:
        if index < self.num_dense_layers:
            return super().mlp(index)
        router = Router(
            Routing(
                self.num_experts, self.num_experts_per_tok, "sigmoid", self.norm_topk_prob, 1e-6
            ),
            choice_bias="expert_bias" if self.use_expert_bias else None,
            gain=self.routed_scaling_factor,
        )
        size, activation = self.moe_intermediate_size, expert_activation("silu")
        return Moe(router, size, activation, "feed_forward", inputs=("w1", "w3"), output="w2")
