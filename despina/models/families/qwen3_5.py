"""Qwen3.5 and Qwen3-Next: gated delta nets in three layers of four, and gated attention."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field, PositiveInt

from despina.kernels.schema import ScanShape
from despina.models.families.qwen3_moe import QwenSharedExperts
from despina.models.families.qwen3_vl import AXES_KEYS, with_axes
from despina.models.family import FULL, LINEAR, HybridType, WithAttentionBias, WithLayerTypes
from despina.models.graph import Module
from despina.models.layers.attention import Attention
from despina.models.layers.norm import RmsNorm
from despina.models.layers.recurrent import Convolution, GatedDeltaNet
from despina.models.layers.rope import Rope
from despina.models.readers.gguf.form import GgufForm, Layer, norm_offsets, swapped_axes
from despina.models.readers.tensors import picked_rows, with_columns_for


def _split_inputs(layer: Layer) -> None:
    """Newer GGUF files fuse the four projections in pairs."""
    heads, values = layer.config["linear_num_value_heads"], _width(layer, "value")
    if fused := layer.get("attn_qkv_gate.weight"):
        layer.split("attn_qkv_gate", {"attn_qkv": fused.shape[0] - values, "attn_gate": values})
    if "ssm_beta_alpha.weight" in layer:
        layer.split("ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})


def _untile_value_heads(layer: Layer) -> None:
    """llama.cpp has each key head's first value head, then each one's second, and so on."""
    heads, key_heads = (layer.config[f"linear_num_{kind}_heads"] for kind in ("value", "key"))
    if "ssm_a" not in layer or heads == key_heads:
        return
    values = layer["ssm_out.weight"].shape[-1]
    of_heads, of_values = (swapped_axes(heads // key_heads, key_heads, n) for n in (heads, values))
    for name in ("ssm_a", "ssm_dt.bias", "ssm_alpha.weight", "ssm_beta.weight"):
        layer.pick(name, of_heads)
    for name in ("attn_qkv.weight", "attn_gate.weight", "ssm_conv1d.weight"):
        start = layer[name].shape[0] - values  # Queries and keys come first.
        layer.pick(name, np.concatenate([np.arange(start), start + of_values]))
    layer["ssm_out.weight"] = with_columns_for(layer["ssm_out.weight"], np.argsort(of_values))


def _join_inputs_by_key_head(layer: Layer) -> None:
    """Qwen3-Next has each key head's queries, keys, values and gates together. Older files too."""
    if "ssm_a" in layer and "attn_qkv.weight" in layer:
        parts = [layer.pop("attn_qkv.weight"), layer.pop("attn_gate.weight")]
        keys, values = _width(layer, "key"), _width(layer, "value")
        rows = np.split(np.arange(sum(part.shape[0] for part in parts)), [keys, 2 * keys, -values])
        by_head = [each.reshape(layer.config["linear_num_key_heads"], -1) for each in rows]
        layer["ssm_in.weight"] = picked_rows(parts, np.hstack(by_head).ravel())


def _width(layer: Layer, kind: str) -> int:
    return int(layer.config[f"linear_num_{kind}_heads"] * layer.config[f"linear_{kind}_head_dim"])


class Qwen35(WithAttentionBias, WithLayerTypes):
    model_type = "qwen3_5_text"
    wrappers = ("qwen3_5",)
    gguf = GgufForm(
        ("qwen35",),
        keys={
            "linear_conv_kernel_dim": "ssm.conv_kernel",
            "linear_key_head_dim": "ssm.state_size",
            "linear_num_key_heads": "ssm.group_count",
            "linear_num_value_heads": "ssm.time_step_rank",
        },
        derive=lambda header: {
            "linear_value_head_dim": header.keys["ssm.inner_size"]
            // header.config["linear_num_value_heads"]
        },
        names={
            "attn_qkv": "linear_attn.in_proj_qkv",
            "attn_gate": "linear_attn.in_proj_z",
            "ssm_beta": "linear_attn.in_proj_b",
            "ssm_alpha": "linear_attn.in_proj_a",
        },
        modules={"mamba": "linear_attn"},
        undo=(norm_offsets, _split_inputs, _untile_value_heads),
    )
    has_mtp = True
    is_by_key_head: ClassVar[bool] = False

    hidden_act: Literal["silu", "swish"] = "silu"
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] | None = None
    max_position_embeddings: int = Field(32768, ge=2)
    partial_rotary_factor: float = 0.25
    layer_types: list[HybridType] | None = None
    full_attention_interval: PositiveInt = 4
    linear_conv_kernel_dim: PositiveInt = 4
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128

    def mixer(self, index: int) -> Module:
        if self.get_layer_types()[index] == FULL:
            return self.attention(index)
        shape = ScanShape(
            self.linear_num_value_heads,
            self.linear_num_key_heads,
            self.linear_key_head_dim,
            self.linear_value_head_dim,
        )
        convolution = Convolution("conv1d", self.linear_conv_kernel_dim)
        return GatedDeltaNet(shape, convolution, self.rms_norm_eps, self.is_by_key_head)

    def rotated_share(self) -> float:
        return self.partial_rotary_factor

    def attention(self, index: int) -> Attention:
        norms = (self.norm("q_norm"), self.norm("k_norm"))
        return replace(super().attention(index), head_norms=norms, gated=True)

    def norm(self, name: str | None) -> RmsNorm:
        return RmsNorm(name, self.rms_norm_eps, offset=1)

    def default_layer_type(self, index: int) -> str:
        return LINEAR if (index + 1) % self.full_attention_interval else FULL

    def rope(self, index: int) -> Rope:
        return with_axes(super().rope(index), super().rope_keys(index), (11, 11, 10))

    def rope_keys(self, index: int) -> dict[str, Any]:
        return super().rope_keys(index) | AXES_KEYS


class Qwen35Moe(Qwen35, QwenSharedExperts):
    model_type = "qwen3_5_moe_text"
    wrappers = ("qwen3_5_moe",)
    gguf = Qwen35.gguf.like("qwen35moe")

    num_key_value_heads: PositiveInt | None = 2
    norm_topk_prob: Literal[True] = True


class Qwen3Next(Qwen35, QwenSharedExperts):
    model_type = "qwen3_next"
    gguf = Qwen35.gguf.like(
        "qwen3next",
        names={"ssm_in": "linear_attn.in_proj_qkvz", "ssm_ba": "linear_attn.in_proj_ba"},
        undo=(norm_offsets, _join_inputs_by_key_head),
    )
    is_by_key_head = True

    num_key_value_heads: PositiveInt | None = 2
    norm_topk_prob: bool = True
