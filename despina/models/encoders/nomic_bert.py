"""Nomic's BERT: rotary positions, a gated MLP and no biases."""

from dataclasses import replace
from typing import Literal

from pydantic import AliasChoices, Field, PositiveInt

from despina.models.config import Positive
from despina.models.encoder import Encoder
from despina.models.encoders.bert import Bert
from despina.models.family import MAX_LAYERS
from despina.models.graph import Module
from despina.models.layers.containers import Residual, Sequential
from despina.models.layers.encoder_attention import EncoderAttention
from despina.models.layers.mlp import Activation, Mlp
from despina.models.readers.weights import Naming


class NomicBert(Bert):
    """Its configs have Transformers' keys, those of Nomic's own code, or both."""

    model_type = "nomic_bert"
    gguf = Bert.gguf.like(
        "nomic-bert",
        names={
            "token_embd_norm": "emb_ln",
            "attn_qkv": "attn.Wqkv",
            "attn_output": "attn.out_proj",
            "attn_output_norm": "norm1",
            "ffn_gate": "mlp.fc12",
            "ffn_up": "mlp.fc11",
            "ffn_down": "mlp.fc2",
            "layer_output_norm": "norm2",
        },
        modules={"layers": "encoder.layers"},
        keeps_qkv_fused=True,
    )
    naming = Naming("bert.", renamed=((r"^nomic_bert\.", ""),))
    replaces_remote_code = True
    layers_name = "encoder.layers"

    hidden_size: PositiveInt = Field(validation_alias=AliasChoices("hidden_size", "n_embd"))
    intermediate_size: PositiveInt = Field(
        3072, validation_alias=AliasChoices("intermediate_size", "n_inner")
    )
    num_hidden_layers: int = Field(
        gt=0, le=MAX_LAYERS, validation_alias=AliasChoices("num_hidden_layers", "n_layer")
    )
    num_attention_heads: PositiveInt = Field(
        validation_alias=AliasChoices("num_attention_heads", "n_head")
    )
    max_position_embeddings: PositiveInt = Field(
        2048, validation_alias=AliasChoices("max_position_embeddings", "n_positions")
    )
    layer_norm_eps: Positive = Field(
        1e-12, validation_alias=AliasChoices("layer_norm_eps", "layer_norm_epsilon")
    )
    rope_theta: Positive = Field(
        1000, validation_alias=AliasChoices("rope_theta", "rotary_emb_base")
    )
    hidden_act: Activation = "silu"
    #: With a factor, Nomic's code rotates a longer text than the trained one in another way.
    rotary_scaling_factor: Positive | None = None
    max_trained_positions: PositiveInt = 2048

    # Nomic's code builds other models too, such as its mixture and its vision tower.
    activation_function: Literal["swiglu"] = "swiglu"
    causal: Literal[False] = False
    moe_every_n_layers: Literal[0] | None = None
    parallel_block: Literal[False] = False
    prenorm: Literal[False] = False
    rotary_emb_fraction: float = Field(1, ge=1, le=1)
    rotary_emb_interleaved: Literal[False] = False
    rotary_emb_scale_base: None = None
    use_rms_norm: Literal[False] = False

    def encoder(self) -> Encoder:
        encoder = super().encoder()
        longest = min(encoder.context_length, self.max_trained_positions)
        return replace(encoder, context_length=longest) if self.rotary_scaling_factor else encoder

    def after_embedding(self) -> Module:
        return Sequential(self.token_types(), self.layer_norm("emb_ln"))

    def layer(self, index: int) -> Module:
        heads, rope = (self.num_attention_heads, self.head_size(index)), self.rope(index)
        attention = EncoderAttention(*heads, ("attn.Wqkv",), "attn.out_proj", False, rope)
        mlp = Mlp(self.intermediate_size, self.hidden_act, inputs=("fc12", "fc11"), output="fc2")
        return Sequential(
            Residual(attention), self.layer_norm("norm1"), Residual(mlp), self.layer_norm("norm2")
        )
