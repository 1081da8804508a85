"""Qwen3: Llama with a norm of each query head and key head."""

from dataclasses import replace

from pydantic import PositiveInt

from despina.models.families.qwen2 import Qwen
from despina.models.layers.attention import Attention
from despina.models.readers.gguf.form import GgufForm


class Qwen3(Qwen):
    model_type = "qwen3"
    gguf = GgufForm(("qwen3",))

    head_dim: PositiveInt | None = 128
    attention_bias: bool = False

    def attention(self, index: int) -> Attention:
        norms = (self.norm("q_norm"), self.norm("k_norm"))
        return replace(super().attention(index), head_norms=norms)
