"""EmbeddingGemma: Gemma 3, with attention in both directions."""

from dataclasses import replace
from typing import Literal

from despina.models.config import ConfigError
from despina.models.decoder import Decoder
from despina.models.encoder import Encoder
from despina.models.families.gemma3 import Gemma3
from despina.models.graph import Module
from despina.models.layers.encoder_attention import EncoderAttention


class EmbeddingGemma(Gemma3):
    gguf = Gemma3.gguf.like("gemma-embedding", config={"use_bidirectional_attention": True})

    use_bidirectional_attention: Literal[True]
    is_causal: Literal[False] | None = None

    def decoder(self) -> Decoder:
        raise ConfigError(
            "sets use_bidirectional_attention, and so does not generate text. To serve it as an "
            "embedding model, add --convert embed."
        )

    def encoder(self) -> Encoder:
        return replace(Encoder.of_decoder(super().decoder()), decoder=None)

    def mixer(self, index: int) -> Module:
        causal = self.attention(index)
        return EncoderAttention(
            causal.num_heads,
            causal.head_size,
            tuple(f"{causal.name}.{name}" for name in causal.inputs),
            f"{causal.name}.{causal.output}",
            causal.input_bias,
            causal.rope,
            causal.window and max(1, causal.window // 2),
            num_kv_heads=causal.num_kv_heads,
            head_norms=(self.norm("self_attn.q_norm"), self.norm("self_attn.k_norm")),
            scale=causal.scale,
        )
