"""Granite: Llama with four multipliers."""

from dataclasses import replace

from despina.models.config import Positive
from despina.models.decoder import Decoder
from despina.models.families.llama import Llama
from despina.models.graph import Module
from despina.models.layers.attention import Attention
from despina.models.layers.containers import Residual, Scale, Sequential
from despina.models.readers.gguf.form import GgufForm, Header, Json, Unreadable, rope_pairs


def _require_rope(header: Header) -> Json:
    if not header.keys.get("rope.scaling.finetuned", True):  # That is how the converter says so.
        raise Unreadable("has no rope, and only Granite's hybrids are read without one")
    return {}


class Granite(Llama):
    model_type = "granite"
    gguf = GgufForm(
        ("granite",),
        keys={
            "embedding_multiplier": "embedding_scale",
            "attention_multiplier": "attention.scale",
            "residual_multiplier": "residual_scale",
            "logits_scaling": "logit_scale",
        },
        derive=_require_rope,
        undo=(rope_pairs,),
    )

    embedding_multiplier: Positive = 1
    attention_multiplier: Positive = 1
    residual_multiplier: Positive = 1
    logits_scaling: Positive = 1

    def decoder(self) -> Decoder:
        return replace(
            super().decoder(),
            after_embedding=Scale(self.embedding_multiplier),
            after_head=Scale(1 / self.logits_scaling),
        )

    def layer(self, index: int) -> Module:
        scale = Scale(self.residual_multiplier)
        return Sequential(
            Residual(self.norm("input_layernorm"), self.mixer(index), scale),
            Residual(self.norm("post_attention_layernorm"), self.mlp(index), scale),
        )

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), scale=self.attention_multiplier)
