"""Qwen2 and 2.5: Llama with biased queries, keys and values."""

from dataclasses import replace

from pydantic import Field, PositiveInt

from despina.models.family import FULL, SLIDING, AttentionType, WithLayerTypes
from despina.models.layers.attention import Attention
from despina.models.readers.gguf.form import GgufForm


class Qwen(WithLayerTypes):
    """The keys that every generation shares."""

    intermediate_size: PositiveInt = 22016
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: int = Field(32768, ge=2)
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    max_window_layers: int = 28
    layer_types: list[AttentionType] | None = None

    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def default_layer_type(self, index: int) -> str:
        return SLIDING if self.window() and index >= self.max_window_layers else FULL


class Qwen2(Qwen):
    model_type = "qwen2"
    gguf = GgufForm(("qwen2",))

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), input_bias=True)
