"""ModernBERT: norms first, rotary positions, a gated MLP, and windows in most layers."""

from typing import Any, Literal

from pydantic import Field, PositiveInt

from despina.models.config import Positive
from despina.models.encoder import Encoder
from despina.models.family import FULL, SLIDING, AttentionType, EncoderFamily, WithLayerTypes
from despina.models.graph import Module
from despina.models.layers.containers import Linear, Residual, Sequential, numbered
from despina.models.layers.encoder_attention import EncoderAttention
from despina.models.layers.mlp import Activate, Activation, Mlp
from despina.models.layers.norm import LayerNorm


class ModernBert(EncoderFamily, WithLayerTypes):
    model_type = "modernbert"

    intermediate_size: PositiveInt = 1152
    hidden_activation: Activation = "gelu"
    max_position_embeddings: int = Field(8192, ge=2)
    norm_eps: Positive = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False

    layer_types: list[AttentionType] | None = None
    global_attn_every_n_layers: PositiveInt = 3
    #: The window, both sides together.
    local_attention: int = Field(128, ge=2)
    global_rope_theta: Positive = 160_000
    local_rope_theta: Positive = 10_000
    rope_scaling: None = None

    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_bias: bool = False
    classifier_activation: Activation = "gelu"

    def encoder(self) -> Encoder:
        return Encoder(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            context_length=self.max_position_embeddings,
            naming=self.naming,
            embedding_name="embeddings.tok_embeddings",
            body=Sequential(
                self.layer_norm("embeddings.norm"),
                numbered("layers", map(self.layer, range(self.num_hidden_layers))),
                self.layer_norm("final_norm"),
            ),
            classifier_pooling="CLS" if self.classifier_pooling == "cls" else "MEAN",
            before_classifier=Sequential(
                Linear("head.dense", self.hidden_size, self.classifier_bias),
                Activate(self.classifier_activation),
                self.layer_norm("head.norm"),
            ),
        )

    def layer(self, index: int) -> Module:
        attention_norm = self.layer_norm("attn_norm") if index else Sequential()
        size, activation = self.intermediate_size, self.hidden_activation
        mlp = Mlp(size, activation, bias=self.mlp_bias, inputs=("Wi",), output="Wo")
        return Sequential(
            Residual(attention_norm, self.mixer(index)), Residual(self.layer_norm("mlp_norm"), mlp)
        )

    def mixer(self, index: int) -> Module:
        return EncoderAttention(
            self.num_attention_heads,
            self.head_size(index),
            ("attn.Wqkv",),
            "attn.Wo",
            self.attention_bias,
            self.rope(index),
            self.local_attention // 2 if self.get_layer_types()[index] == SLIDING else None,
        )

    def layer_norm(self, name: str) -> LayerNorm:
        return LayerNorm(name, self.norm_eps, self.norm_bias)

    def default_layer_type(self, index: int) -> str:
        return SLIDING if index % self.global_attn_every_n_layers else FULL

    def rope_keys(self, index: int) -> dict[str, Any]:
        thetas = {FULL: self.global_rope_theta, SLIDING: self.local_rope_theta}
        return self.rope_keys_by_layer_type(index, thetas)
