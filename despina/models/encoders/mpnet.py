"""MPNet: RoBERTa with no token types, and a learned score for each distance between two tokens."""

from typing import Literal

from despina.models.encoders.roberta import Roberta
from despina.models.graph import Module
from despina.models.layers.containers import Residual, Sequential
from despina.models.layers.encoder_attention import DistanceBias, EncoderAttention
from despina.models.readers.weights import Naming


class MpNet(Roberta):
    model_type = "mpnet"
    naming = Naming("mpnet.")

    relative_attention_num_buckets: Literal[32] = 32

    def first_position(self) -> int:
        return 2  # Transformers does not ask the config.

    def token_types(self) -> Module:
        return Sequential()

    def mixer(self, index: int) -> Module:
        attention = EncoderAttention(
            self.num_attention_heads,
            self.head_size(index),
            ("attention.attn.q", "attention.attn.k", "attention.attn.v"),
            "attention.attn.o",
            distance_bias=DistanceBias("mpnet.encoder.relative_attention_bias"),
        )
        return Sequential(Residual(attention), self.layer_norm("attention.LayerNorm"))
