"""Granite 4: Mamba-2 in most layers, attention in a few, and with or without experts."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from despina.kernels.schema import ScanShape
from despina.models.config import Limits
from despina.models.families.granitemoe import GraniteMoeShared
from despina.models.family import FULL, LINEAR, HybridType, WithLayerTypes
from despina.models.graph import Module
from despina.models.layers.recurrent import Convolution, Mamba2
from despina.models.layers.rope import Rope
from despina.models.readers.gguf.form import Header, Json


def _keys_of_gguf(header: Header) -> Json:
    rotates = header.keys.get("rope.scaling.finetuned", True)
    expand = header.keys["ssm.inner_size"] // header.config["hidden_size"]
    return {"position_embedding_type": "rope" if rotates else "nope", "mamba_expand": expand}


class GraniteMoeHybrid(GraniteMoeShared, WithLayerTypes):
    model_type = "granitemoehybrid"
    gguf = GraniteMoeShared.gguf.like(
        "granitehybrid",
        keys={
            "mamba_d_conv": "ssm.conv_kernel",
            "mamba_d_state": "ssm.state_size",
            "mamba_n_groups": "ssm.group_count",
            "mamba_n_heads": "ssm.time_step_rank",
        },
        config={"num_local_experts": 0},
        derive=_keys_of_gguf,
    )

    hidden_act: Literal["silu", "swish"] = "silu"
    layer_types: list[HybridType] | None = None
    position_embedding_type: Literal["rope", "nope"] | None = None
    num_local_experts: NonNegativeInt = 8
    num_experts_per_tok: NonNegativeInt = 2
    shared_intermediate_size: PositiveInt = 1024
    mamba_n_heads: PositiveInt = 128
    mamba_n_groups: PositiveInt = 1
    mamba_d_state: PositiveInt = 256
    mamba_d_conv: PositiveInt = 4
    mamba_expand: PositiveInt = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: Limits = Limits()

    def mixer(self, index: int) -> Module:
        if self.get_layer_types()[index] == FULL:
            return self.attention(index)
        head_size = self.mamba_expand * self.hidden_size // self.mamba_n_heads
        return Mamba2(
            ScanShape(self.mamba_n_heads, self.mamba_n_groups, self.mamba_d_state, head_size),
            Convolution("conv1d", self.mamba_d_conv, self.mamba_conv_bias),
            self.rms_norm_eps,
            "mamba",
            self.mamba_proj_bias,
            self.time_step_limit,
        )

    def mlp(self, index: int) -> Module:
        return super().mlp(index) if self.num_local_experts else self.shared_mlp()

    def rope(self, index: int) -> Rope | None:
        return super().rope(index) if self.position_embedding_type == "rope" else None

    def default_layer_type(self, index: int) -> str:
        return LINEAR
