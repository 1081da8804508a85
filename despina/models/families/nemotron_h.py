"""Nemotron-H and Nemotron 3: each layer is one block, of Mamba-2, attention, an MLP or experts."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, PositiveInt, model_validator

from despina.kernels.schema import ScanShape
from despina.models.config import Limits, Positive
from despina.models.decoder import Decoder
from despina.models.families.glm4_moe import GroupedRouting
from despina.models.family import FULL, LINEAR, HybridType, WithLayerTypes
from despina.models.graph import Module
from despina.models.layers.containers import Linear, Residual, Sequential, Sum
from despina.models.layers.mlp import Activation, Mlp
from despina.models.layers.moe import Moe, expert_activation
from despina.models.layers.recurrent import Convolution, Mamba2
from despina.models.layers.rope import Rope
from despina.models.readers.gguf.form import GgufForm, rope_pairs

_LETTERS = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}
_TYPE_KEYS = ("layers_block_type", "layer_types", "hybrid_override_pattern")


def _spelled_out(types: object) -> object:
    return [_LETTERS.get(letter, letter) for letter in types] if isinstance(types, str) else types


class NemotronH(GroupedRouting, WithLayerTypes):
    model_type = "nemotron_h"
    gguf = GgufForm(
        ("nemotron_h", "nemotron_h_moe"),
        keys={
            "layer_norm_epsilon": "attention.layer_norm_epsilon",
            "conv_kernel": "ssm.conv_kernel",
            "ssm_state_size": "ssm.state_size",
            "n_groups": "ssm.group_count",
            "mamba_num_heads": "ssm.time_step_rank",
            "moe_shared_expert_intermediate_size": "expert_shared_feed_forward_length",
            "moe_latent_size": "moe_latent_size",
        },
        derive=lambda header: {
            "mamba_head_dim": header.keys["ssm.inner_size"] // header.config["mamba_num_heads"]
        },
        names={
            "token_embd": "embeddings",
            "output_norm": "norm_f",
            "attn_norm": "norm",
            "ffn_latent_down": "mixer.fc1_latent_proj",
            "ffn_latent_up": "mixer.fc2_latent_proj",
        },
        modules=dict.fromkeys(("self_attn", "mamba", "mlp"), "mixer")
        | {"shared_expert": "shared_experts"},
        undo=(rope_pairs,),
    )
    inert_keys = (
        *("attention_bias", "mamba_proj_bias", "expand", "norm_eps", "rms_norm_eps"),
        *("chunk_size", "use_mamba_kernels", "residual_in_fp32", "num_logits_to_keep"),
        *("time_step_min", "time_step_max", "time_step_floor", "time_step_rank"),
        *("rescale_prenorm_residual", "n_shared_experts", "moe_shared_expert_overlap"),
        *("num_nextn_predict_layers", "mtp_hybrid_override_pattern", "mtp_layers_block_type"),
        *("output_router_logits", "mamba_num_groups", "mamba_state_dim", "num_query_groups"),
    )

    layer_types: Annotated[
        list[HybridType | Literal["mlp", "moe"]], BeforeValidator(_spelled_out)
    ] = Field(validation_alias=AliasChoices(*_TYPE_KEYS))
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = Field(
        128, validation_alias=AliasChoices("head_dim", "attention_head_dim")
    )
    max_position_embeddings: int = Field(4096, ge=2)
    rms_norm_eps: Positive = Field(1e-5, alias="layer_norm_epsilon")
    hidden_act: Activation = Field("relu2", alias="mlp_hidden_act")
    mlp_bias: bool = False
    moe_intermediate_size: PositiveInt = 7688
    moe_shared_expert_intermediate_size: PositiveInt = 7688
    moe_latent_size: PositiveInt | None = None
    mamba_hidden_act: Literal["silu", "swish"] = "silu"
    mamba_num_heads: PositiveInt = 128
    mamba_head_dim: PositiveInt = 64
    ssm_state_size: PositiveInt = 128
    n_groups: PositiveInt = Field(8, validation_alias=AliasChoices("mamba_n_groups", "n_groups"))
    conv_kernel: PositiveInt = Field(
        4, validation_alias=AliasChoices("mamba_d_conv", "conv_kernel")
    )
    use_conv_bias: bool = Field(
        True, validation_alias=AliasChoices("mamba_conv_bias", "use_conv_bias")
    )
    use_bias: bool = False
    time_step_limit: Limits = Field(
        Limits(), validation_alias=AliasChoices("mamba_dt_limit", "time_step_limit")
    )

    @model_validator(mode="before")
    @classmethod
    def _count_layers(cls, config: dict[str, Any]) -> dict[str, Any]:
        types = next((config[key] for key in _TYPE_KEYS if key in config), None)
        return (
            config | {"num_hidden_layers": len(types)} if isinstance(types, str | list) else config
        )

    def decoder(self) -> Decoder:
        decoder = super().decoder()
        return replace(decoder, embedding_name="embeddings", final_norm=self.norm("norm_f"))

    def layer(self, index: int) -> Module:
        return Residual(self.norm("norm"), self.mixer(index))

    def mixer(self, index: int) -> Module:
        match self.layer_types[index]:
            case "full_attention":
                return replace(self.attention(index), name="mixer")
            case "mlp":
                return self._mlp(self.intermediate_size, "mixer")
            case "moe":
                shared = self._mlp(self.moe_shared_expert_intermediate_size, "mixer.shared_experts")
                return Sum(self._experts(), shared)
        return Mamba2(
            ScanShape(
                self.mamba_num_heads, self.n_groups, self.ssm_state_size, self.mamba_head_dim
            ),
            Convolution("conv1d", self.conv_kernel, self.use_conv_bias),
            self.rms_norm_eps,
            "mixer",
            self.use_bias,
            self.time_step_limit,
        )

    def rope(self, index: int) -> Rope | None:
        return None

    def _mlp(self, size: int, name: str) -> Mlp:
        return Mlp(size, self.hidden_act, False, self.mlp_bias, name, inputs=("up_proj",))

    def _experts(self) -> Module:
        activation = expert_activation(self.hidden_act, gated=False)
        moe = Moe(self.router(), self.moe_intermediate_size, activation, "mixer", ("up_proj",))
        if not self.moe_latent_size:
            return moe
        return Sequential(
            replace(moe, before=Linear("fc1_latent_proj", self.moe_latent_size, self.mlp_bias)),
            Linear("mixer.fc2_latent_proj", self.hidden_size, self.mlp_bias),
        )
