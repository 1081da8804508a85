"""gpt-oss: experts with a clamped gate, attention sinks, and a window in every other layer."""

from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, Field, PositiveInt

from despina.kernels.schema import Activation, Routing
from despina.models.config import Positive
from despina.models.family import (
    FULL,
    SLIDING,
    AttentionType,
    WithAttentionBias,
    WithLayerTypes,
    WithWindow,
)
from despina.models.graph import Module
from despina.models.layers.attention import Attention
from despina.models.layers.moe import Moe, Router
from despina.models.readers.gguf.form import GgufForm, Layer, swapped_axes
from despina.models.readers.tensors import picked_rows, transposed
from despina.models.readers.weights import Naming

_ROPE = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def _alternate_gates_and_ups(layer: Layer) -> None:
    """Where the biases are in one tensor, as in some of Ollama's files, they still alternate."""
    if "ffn_gate_exps.bias" in layer:
        matrices = layer["ffn_gate_up_exps.weight"]
        order = swapped_axes(2, matrices.shape[1] // 2, matrices.shape[1])
        layer.pick("ffn_gate_up_exps.weight", order)
        biases = [transposed(layer.pop(f"ffn_{part}_exps.bias")) for part in ("gate", "up")]
        layer["ffn_gate_up_exps.bias"] = transposed(picked_rows(biases, order))


class GptOss(WithAttentionBias, WithWindow, WithLayerTypes):
    model_type = "gpt_oss"
    gguf = GgufForm(
        ("gpt-oss",),
        defaults={
            "rope.scaling.type": "yarn",
            "rope.scaling.original_context_length": 4096,
            "rope.scaling.yarn_truncate": False,
            "tokenizer.ggml.pre": "gpt-4o",
        },
        names={
            "attn_sinks.weight": "self_attn.sinks",
            "ffn_gate_inp": "mlp.router",
            "ffn_gate_up_exps.bias": "mlp.experts.gate_up_proj_bias",
            "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
        },
        undo=(_alternate_gates_and_ups,),
        window_period=2,
    )
    naming = Naming(transposed=(r"\.experts\.\w+_proj$",))

    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 64
    attention_bias: bool = True
    rms_norm_eps: Positive = 1e-5
    max_position_embeddings: int = Field(131072, ge=2)
    rope_theta: Positive = 150_000
    rope_parameters: dict[str, Any] | None = _ROPE
    sliding_window: PositiveInt = 128
    layer_types: list[AttentionType] | None = None
    num_local_experts: PositiveInt = Field(
        128, validation_alias=AliasChoices("num_local_experts", "num_experts")
    )
    num_experts_per_tok: PositiveInt = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), has_sinks=True)

    def mlp(self, index: int) -> Module:
        routing = Routing(self.num_local_experts, self.num_experts_per_tok)
        activation = Activation("clamped_silu_gate", self.swiglu_alpha, self.swiglu_limit)
        router = Router(routing, "router", bias=True)
        return Moe(router, self.intermediate_size, activation, is_gpt_oss=True)

    def default_layer_type(self, index: int) -> str:
        return FULL if index % 2 else SLIDING
