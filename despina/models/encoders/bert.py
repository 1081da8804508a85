"""BERT: learned positions and token types, and a layer norm after each residual sum."""

from typing import ClassVar, Literal

from pydantic import NonNegativeInt, PositiveInt

from despina.kernels.encoder_schema import TOKEN_TYPES
from despina.models.config import Positive
from despina.models.encoder import Encoder
from despina.models.family import EncoderFamily
from despina.models.graph import Module
from despina.models.layers.containers import Linear, Residual, Sequential, numbered
from despina.models.layers.embedding import LearnedPositions
from despina.models.layers.encoder_attention import EncoderAttention
from despina.models.layers.mlp import Activate, Activation
from despina.models.layers.norm import LayerNorm
from despina.models.readers.gguf.form import GgufForm, Header, Json, Unreadable
from despina.models.readers.weights import Naming

OLDER_NORM_NAMES = ((r"\.gamma$", ".weight"), (r"\.beta$", ".bias"))


def _keys_of_gguf(header: Header) -> Json:
    """llama.cpp stores RoBERTa and DistilBERT as BERT too, the second with no token types."""
    head = [f"{name}.weight" in header.shapes for name in ("cls", "cls.output")]
    types = header.shapes.get("token_types.weight")
    if any(head) and not (all(head) and types):
        raise Unreadable(
            "lacks part of its classifier, which llama.cpp keeps whole only for RoBERTa",
            "Give its safetensors checkpoint.",
        )
    return {"type_vocab_size": (1, *types)[-2] if types else 0}


class Bert(EncoderFamily):
    model_type = "bert"
    gguf = GgufForm(
        ("bert",),
        keys={"layer_norm_eps": "attention.layer_norm_epsilon"},
        derive=_keys_of_gguf,
        names={
            "token_embd": "embeddings.word_embeddings",
            "token_types": "embeddings.token_type_embeddings",
            "position_embd": "embeddings.position_embeddings",
            "token_embd_norm": "embeddings.LayerNorm",
            "attn_q": "attention.self.query",
            "attn_k": "attention.self.key",
            "attn_v": "attention.self.value",
            "attn_output": "attention.output.dense",
            "attn_output_norm": "attention.output.LayerNorm",
            "ffn_up": "intermediate.dense",
            "ffn_down": "output.dense",
            "layer_output_norm": "output.LayerNorm",
            "cls": "pooler.dense",
            "cls.output": "classifier",
        },
        modules={"layers": "encoder.layer"},
    )
    naming = Naming("bert.", renamed=OLDER_NORM_NAMES)
    layers_name: ClassVar[str] = "encoder.layer"
    classifier_name: ClassVar[str] = "classifier"

    intermediate_size: PositiveInt = 3072
    hidden_act: Activation = "gelu"
    layer_norm_eps: Positive = 1e-12
    max_position_embeddings: PositiveInt = 512
    type_vocab_size: NonNegativeInt = 2
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False

    def encoder(self) -> Encoder:
        return Encoder(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            context_length=self.max_position_embeddings - self.first_position(),
            naming=self.naming,
            embedding_name="embeddings.word_embeddings",
            body=Sequential(
                self.after_embedding(),
                numbered(self.layers_name, map(self.layer, range(self.num_hidden_layers))),
            ),
            before_classifier=self.before_classifier(),
            classifier_name=self.classifier_name,
        )

    def after_embedding(self) -> Module:
        positions = LearnedPositions(
            "embeddings.position_embeddings", self.max_position_embeddings, self.first_position()
        )
        return Sequential(self.token_types(), positions, self.layer_norm("embeddings.LayerNorm"))

    def first_position(self) -> int:
        return 0

    def token_types(self) -> Module:
        name = "embeddings.token_type_embeddings"
        types = LearnedPositions(name, self.type_vocab_size, index=TOKEN_TYPES)
        return types if self.type_vocab_size else Sequential()

    def layer(self, index: int) -> Module:
        return Sequential(
            self.mixer(index),
            Residual(
                Linear("intermediate.dense", self.intermediate_size, bias=True),
                Activate(self.hidden_act),
                Linear("output.dense", self.hidden_size, bias=True),
            ),
            self.layer_norm("output.LayerNorm"),
        )

    def mixer(self, index: int) -> Module:
        inputs = ("attention.self.query", "attention.self.key", "attention.self.value")
        attention = EncoderAttention(
            self.num_attention_heads, self.head_size(index), inputs, "attention.output.dense"
        )
        return Sequential(Residual(attention), self.layer_norm("attention.output.LayerNorm"))

    def before_classifier(self) -> Module:
        return Sequential(Linear("pooler.dense", self.hidden_size, bias=True), Activate("tanh"))

    def layer_norm(self, name: str) -> LayerNorm:
        return LayerNorm(name, self.layer_norm_eps)
