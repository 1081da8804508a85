"""Granite's mixtures: experts in place of the MLP, and in some a shared one beside them."""

from dataclasses import replace

from pydantic import NonNegativeInt, PositiveInt

from despina.kernels.schema import Routing
from despina.models.families.granite import Granite
from despina.models.graph import Module
from despina.models.layers.containers import Sum
from despina.models.layers.mlp import Mlp
from despina.models.layers.moe import Moe, Router, expert_activation
from despina.models.readers.gguf.form import Layer, rope_pairs
from despina.models.readers.weights import Naming


def _join_shared_mlp(layer: Layer) -> None:
    for kind in ("", "_shexp"):
        layer.join([f"ffn_gate{kind}", f"ffn_up{kind}"], f"ffn_up{kind}")


class GraniteMoe(Granite):
    model_type = "granitemoe"
    naming = Naming(
        renamed=(
            (r"moe\.input_linear\.weight$", "moe.experts.gate_up_proj"),
            (r"moe\.output_linear\.weight$", "moe.experts.down_proj"),
            (r"\.router\.layer\.", ".router."),
        )
    )

    num_local_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2

    def mlp(self, index: int) -> Module:
        router = Router(Routing(self.num_local_experts, self.num_experts_per_tok), "router")
        activation = expert_activation(self.hidden_act)
        return Moe(router, self.intermediate_size, activation, "block_sparse_moe")


class GraniteMoeShared(GraniteMoe):
    model_type = "granitemoeshared"
    gguf = Granite.gguf.like(
        "granitemoe",
        keys={"shared_intermediate_size": "expert_shared_feed_forward_length"},
        names=dict.fromkeys(("ffn_up", "ffn_up_shexp"), "shared_mlp.input_linear")
        | dict.fromkeys(("ffn_down", "ffn_down_shexp"), "shared_mlp.output_linear"),
        modules={"mlp": "block_sparse_moe", "gate": "router"},
        undo=(rope_pairs, _join_shared_mlp),
    )

    shared_intermediate_size: NonNegativeInt = 0

    def mlp(self, index: int) -> Module:
        experts = super().mlp(index)
        return Sum(experts, self.shared_mlp()) if self.shared_intermediate_size else experts

    def shared_mlp(self) -> Mlp:
        mlp = Mlp(self.shared_intermediate_size, self.hidden_act, name="shared_mlp")
        return replace(mlp, inputs=("input_linear",), output="output_linear")
