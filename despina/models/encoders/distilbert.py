"""DistilBERT: BERT under other names, with no token types."""

from pydantic import AliasChoices, Field, PositiveInt

from despina.models.encoders.bert import OLDER_NORM_NAMES, Bert
from despina.models.graph import Module
from despina.models.layers.containers import Linear, Residual, Sequential
from despina.models.layers.encoder_attention import EncoderAttention
from despina.models.layers.mlp import Activate, Activation, Mlp
from despina.models.layers.norm import LayerNorm
from despina.models.readers.weights import Naming


class DistilBert(Bert):
    model_type = "distilbert"
    naming = Naming("distilbert.", renamed=OLDER_NORM_NAMES)
    layers_name = "transformer.layer"

    hidden_size: PositiveInt = Field(validation_alias=AliasChoices("hidden_size", "dim"))
    num_hidden_layers: int = Field(
        gt=0, le=1024, validation_alias=AliasChoices("num_hidden_layers", "n_layers")
    )
    num_attention_heads: PositiveInt = Field(
        validation_alias=AliasChoices("num_attention_heads", "n_heads")
    )
    hidden_dim: PositiveInt = 3072
    activation: Activation = "gelu"

    def token_types(self) -> Module:
        return Sequential()

    def layer(self, index: int) -> Module:
        inputs = ("attention.q_lin", "attention.k_lin", "attention.v_lin")
        return Sequential(
            Residual(
                EncoderAttention(
                    self.num_attention_heads, self.head_size(index), inputs, "attention.out_lin"
                )
            ),
            self.layer_norm("sa_layer_norm"),
            Residual(self.mlp(index)),
            self.layer_norm("output_layer_norm"),
        )

    def mlp(self, index: int) -> Module:
        size, activation = self.hidden_dim, self.activation
        return Mlp(
            size, activation, gated=False, bias=True, name="ffn", inputs=("lin1",), output="lin2"
        )

    def before_classifier(self) -> Module:
        return Sequential(Linear("pre_classifier", self.hidden_size, bias=True), Activate("relu"))

    def layer_norm(self, name: str) -> LayerNorm:
        return LayerNorm(name, 1e-12)  # Transformers does not ask the config.
