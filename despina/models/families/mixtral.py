"""Mixtral: Mistral with experts."""

from pydantic import AliasChoices, Field, PositiveInt

from despina.kernels.schema import Routing
from despina.models.config import Positive
from despina.models.family import WithWindow
from despina.models.graph import Module
from despina.models.layers.moe import Moe, Router, expert_activation
from despina.models.readers.gguf.form import GgufForm, rope_pairs
from despina.models.readers.weights import Naming


class Mixtral(WithWindow):
    model_type = "mixtral"
    gguf = GgufForm(("llama",), when="expert_count", undo=(rope_pairs,))
    naming = Naming(renamed=((r"\.block_sparse_moe\.", ".mlp."),))

    intermediate_size: PositiveInt = 14336
    num_key_value_heads: PositiveInt | None = 8
    rms_norm_eps: Positive = 1e-5
    max_position_embeddings: int = Field(131072, ge=2)
    rope_theta: Positive = 1_000_000
    num_local_experts: PositiveInt = Field(
        8, validation_alias=AliasChoices("num_local_experts", "num_experts")
    )
    num_experts_per_tok: PositiveInt = 2

    def mlp(self, index: int) -> Module:
        router = Router(Routing(self.num_local_experts, self.num_experts_per_tok))
        activation = expert_activation(self.hidden_act)
        return Moe(router, self.intermediate_size, activation, inputs=("w1", "w3"), output="w2")
