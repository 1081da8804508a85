"""GPT-2: learned positions, layer norms, and an MLP with no gate."""

from typing import Literal

from pydantic import AliasChoices, Field, PositiveInt

from despina.models.config import Positive
from despina.models.decoder import Decoder
from despina.models.family import MAX_LAYERS, Family
from despina.models.graph import Module
from despina.models.layers.attention import Attention
from despina.models.layers.containers import Residual, Sequential
from despina.models.layers.embedding import LearnedPositions
from despina.models.layers.mlp import Activation, Mlp
from despina.models.layers.norm import LayerNorm
from despina.models.readers.gguf.form import GgufForm
from despina.models.readers.weights import Naming


class Gpt2(Family):
    model_type = "gpt2"
    gguf = GgufForm(
        ("gpt2",),
        keys={"layer_norm_epsilon": "attention.layer_norm_epsilon"},
        # The converter writes four times the width, whatever the size is.
        derive=lambda header: {"n_inner": header.shapes["blk.0.ffn_up.weight"][0]},
        names={
            "token_embd": "wte",
            "position_embd": "wpe",
            "output_norm": "ln_f",
            "attn_norm": "ln_1",
            "attn_qkv": "attn.c_attn",
            "attn_output": "attn.c_proj",
            "ffn_norm": "ln_2",
        },
        modules={"layers": "h", "up_proj": "c_fc", "down_proj": "c_proj"},
        keeps_qkv_fused=True,
    )
    naming = Naming(
        "transformer.", (r"\.attn\.(masked_)?bias$",), transposed=(r"\.c_\w+\.weight$",)
    )

    hidden_size: PositiveInt = Field(validation_alias=AliasChoices("hidden_size", "n_embd"))
    num_hidden_layers: int = Field(
        gt=0, le=MAX_LAYERS, validation_alias=AliasChoices("num_hidden_layers", "n_layer")
    )
    num_attention_heads: PositiveInt = Field(
        validation_alias=AliasChoices("num_attention_heads", "n_head")
    )
    max_position_embeddings: int = Field(
        1024, ge=2, validation_alias=AliasChoices("max_position_embeddings", "n_positions")
    )
    n_inner: PositiveInt | None = None
    activation_function: Activation = "gelu_new"
    layer_norm_epsilon: Positive = 1e-5
    tie_word_embeddings: bool = True
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False

    def decoder(self) -> Decoder:
        return Decoder(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            context_length=self.max_position_embeddings,
            after_embedding=LearnedPositions("wpe", self.max_position_embeddings),
            layers=tuple(map(self.layer, range(self.num_hidden_layers))),
            final_norm=LayerNorm("ln_f", self.layer_norm_epsilon),
            ties_embeddings=self.tie_word_embeddings,
            naming=self.naming,
            embedding_name="wte",
            layers_name="h",
        )

    def layer(self, index: int) -> Module:
        return Sequential(
            Residual(LayerNorm("ln_1", self.layer_norm_epsilon), self.attention(index)),
            Residual(LayerNorm("ln_2", self.layer_norm_epsilon), self.mlp(index)),
        )

    def attention(self, index: int) -> Attention:
        heads = self.num_attention_heads
        return Attention(
            heads,
            heads,
            self.hidden_size // heads,
            name="attn",
            inputs=("c_attn",),
            output="c_proj",
            input_bias=True,
            output_bias=True,
        )

    def mlp(self, index: int) -> Module:
        size, activation = self.n_inner or 4 * self.hidden_size, self.activation_function
        return Mlp(size, activation, gated=False, bias=True, inputs=("c_fc",), output="c_proj")
